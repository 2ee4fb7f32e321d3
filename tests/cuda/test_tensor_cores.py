"""The routes of 16-bit layers: products on cuBLAS, and Triton launches that read address tables.

Activations and output gradients are exact in bf16 here, so only fastdp's own rounding is left.
"""

import pytest
import torch
from torch import nn

import fastdp
from fastdp.kernels import tensor_cores
from tests.cuda.support import (
    CUBLAS_KEPT,
    CUBLAS_KEPT_SUM,
    CUBLAS_WIDENED,
    SCHEDULES,
    TABLED_GHOST,
    TABLED_KEPT,
    assert_clipped_sum,
    grads_of,
    loop,
    on,
    tabled,
)
from tests.cuda.watching import watch
from tests.truth import Lambda

pytestmark = pytest.mark.filterwarnings("ignore:The AccumulateGrad node's stream")

SAMPLES = 3
# Ghost norms carry a margin. Kept gradients are rounded to bf16, and so are their norms.
TOLERANCE = {"ghost": 2e-4, "keep": 2**-8}


def side_by_side():
    """Aligned and odd widths, so that the tables hold the user's tensors and padded copies."""

    def forward(m, rows, image, *output_grads):
        outputs = m.aligned(rows), m.odd(rows[..., :5]), m.conv(image)
        return sum((y * g).flatten(1).sum(1) for y, g in zip(outputs, output_grads, strict=True))

    conv = nn.Conv2d(3, 8, 3, bias=False)
    model = Lambda(forward, aligned=nn.Linear(16, 8), odd=nn.Linear(5, 11), conv=conv)
    shapes = (10, 16), (3, 6, 5), (10, 8), (10, 11), (8, 4, 3)
    return model, [(torch.randn(SAMPLES, *shape) * 8).round() / 8 for shape in shapes]


def accumulated_step(device, route, dtype=torch.bfloat16, warm_up_on=None, **options):
    """Checks two backward calls that add into one sum, and returns what they launched."""
    model, inputs = side_by_side()
    truth = loop(model, [torch.cat([x, x]) for x in inputs], lambda m, *batch: m(*batch))
    model, inputs = model.to(device), [x.to(device) for x in inputs]
    clipper = fastdp.Clipper(model, truth.middle_bound, routes=route, **options)

    def step():
        model.zero_grad()
        for _ in range(2):
            with torch.autocast("cuda", dtype):
                losses = model(*inputs)
            clipper.backward(losses)
        return losses

    # While these losses live, the parameters keep their nodes of the graph, and those their stream.
    _earlier = on(warm_up_on, step)
    with watch() as seen:
        step()
    assert_clipped_sum(grads_of(model), truth, truth.middle_bound, TOLERANCE[route], **options)
    assert not seen.waits and not seen.races and not seen.strays
    return seen


@pytest.mark.parametrize("schedule", SCHEDULES)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=["bf16", "fp16"])
@pytest.mark.parametrize("route", TOLERANCE)
def test_without_triton_every_product_has_16_bit_operands(
    device, route, dtype, schedule, monkeypatch
):
    monkeypatch.setenv("FASTDP_BACKEND", "torch")
    seen = accumulated_step(device, route, dtype, **SCHEDULES[schedule])
    # Gradients of fp16 operands are kept in bf16 too, so they come through fp32.
    direct = (route, dtype) == ("keep", torch.bfloat16)
    expected = CUBLAS_KEPT | CUBLAS_KEPT_SUM if direct else CUBLAS_WIDENED
    assert seen.products and {launch.name for launch in seen.products} <= expected
    assert all(one.itemsize == 2 for launch in seen.products for one in launch.dtypes)


@pytest.mark.parametrize("schedule", SCHEDULES)
@pytest.mark.parametrize("route", TOLERANCE)
def test_tables_follow_a_warm_up_on_a_side_stream(device, route, schedule, monkeypatch):
    monkeypatch.setenv("FASTDP_BACKEND", "triton")
    seen = accumulated_step(device, route, warm_up_on=torch.cuda.Stream(), **SCHEDULES[schedule])
    assert seen.names >= tabled(route, schedule)
    assert {launch.stream.stream_id for launch in seen.launches} == {0}


def test_tables_are_made_on_the_device_of_the_model(other_device, monkeypatch):
    monkeypatch.setenv("FASTDP_BACKEND", "triton")
    seen = accumulated_step(other_device, "ghost")
    assert seen.names >= TABLED_GHOST | TABLED_KEPT
    assert {launch.stream.device for launch in seen.launches} == {other_device}


@pytest.mark.parametrize("route", TOLERANCE)
def test_a_t4_gets_no_product_in_bf16(device, route, monkeypatch):
    monkeypatch.setenv("FASTDP_BACKEND", "torch")
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda *_: (7, 5))
    monkeypatch.setattr(tensor_cores, "_has_bf16_cores", tensor_cores._has_bf16_cores.__wrapped__)
    seen = accumulated_step(device, route, torch.float16)
    assert not any(torch.bfloat16 in launch.dtypes for launch in seen.launches)
