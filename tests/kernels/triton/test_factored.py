"""Linear and conv kernels against float64 autograd, one sample at a time."""

import pytest
import torch
import torch.nn.functional as F

from fastdp.kernels import alignment, reference
from fastdp.kernels.geometry import ConvGeometry
from fastdp.kernels.triton import KERNELS
from fastdp.kernels.triton.compile_cases import DTYPES
from fastdp.kernels.triton.launch import recording
from tests.kernels.triton.support import EXACT, assert_near, loop, run, squared_norms, transposed

pytestmark = pytest.mark.slow

ONE_TF32_ROUNDING = 2.0**-11
# The base margin is 2⁻²²·S², and for unrelated rows S² is about T times the squared norm.
MARGIN_PER_ROW = 3e-7


def check_layer(kind, x, g, extra, truth, mode):
    """Sample 0 turns non-finite: its norms must say so, and nothing else may notice."""
    x[(0,) * x.dim()], g[(0,) * g.dim()] = float("nan"), float("inf")
    ghost = run(f"{kind}_ghost_norms", x, g, *extra)
    rows = g[0].numel() / truth.shape[1]
    assert_near(ghost[1:], squared_norms(truth[1:]), EXACT + MARGIN_PER_ROW * rows)
    grads, kept = run(f"{kind}_sample_grads", x, g, *extra)
    assert grads.is_contiguous() and not ghost[0].isfinite() and not kept[0].isfinite()
    assert_near(grads[1:], truth[1:], ONE_TF32_ROUNDING if mode == "tf32" else EXACT)
    assert_near(kept[1:], squared_norms(grads[1:]))
    factors = torch.rand(2 * len(x), device=x.device)[::2]
    factors[0] = 0
    total = torch.tensordot(factors.double(), truth, 1)
    assert_near(run(f"{kind}_clipped_sum", x, g, *extra, factors, None), total)
    out = transposed(*total.shape, device=x.device)
    total += out
    assert run(f"{kind}_clipped_sum", x, g, *extra, factors, out) is out
    assert_near(out, total)


@pytest.mark.parametrize(
    "shape",
    [(5, 1, 70, 9), (2, 3, 1030, 5), (3, 11, 6, 5), (2, 67, 17, 131), (4, 97, 5, 3)],
    ids=["one row", "two Gram runs", "short", "several tiles", "split batch"],
)
def test_linear(device, mode, shape):
    B, T, d, p = shape
    a = torch.randn(T, B, 2 * d, device=device).to(DTYPES[mode]).transpose(0, 1)[..., ::2]
    g = torch.randn(B, p, T, device=device).to(DTYPES[mode]).mT
    check_layer("linear", a, g, (), loop(F.linear, (p, d), a, g), mode)


@pytest.mark.parametrize("half", ["bf16", "fp16"])
@pytest.mark.parametrize("shape", [(21, 1, 1030, 2), (7, 3, 70, 67), (3, 1, 8, 1)], ids=str)
def test_short_aligned_rows_ignore_their_padding(device, half, shape):
    B, T, d, p = shape
    a, g = (alignment.aligned(torch.randn(B, T, n, device=device).to(DTYPES[half])) for n in (d, p))
    for rows in (a, g):
        alignment.with_padding(rows)[..., rows.shape[2] :] = torch.nan
    with recording() as launches:
        run("linear_clipped_sum", a, g, torch.ones(B, device=device), None)
    assert launches[0].options["ALIGNED"]
    check_layer("linear", a, g, (), loop(F.linear, (p, d), a, g), half)


@pytest.mark.parametrize("kind", ["none", "bool", "broadcast"])
def test_stream_norms(device, mode, kind):
    B, T, d, p = 3, 19, 70, 9
    a, g = (torch.randn(B, T, n, device=device).to(DTYPES[mode]) for n in (d, p))
    mask = {
        "none": None,
        "bool": torch.rand(p, d, device=device) < 0.5,
        "broadcast": torch.randn(1, d, device=device).expand(p, d),
    }[kind]
    weight = torch.ones((), device=device) if mask is None else mask.double()
    truth = squared_norms(loop(lambda x, w: F.linear(x, w * weight), (p, d), a, g))
    a[0, 0, 0] = float("inf")
    squares = run("linear_stream_norms", a, g, mask)
    assert not squares[0].isfinite()
    assert_near(squares[1:], truth[1:])


@pytest.mark.parametrize(
    ("channels", "size", "geometry", "channels_last"),
    [
        ((6, 4), (21,), ConvGeometry((3,), (2,), (2,), (2,), 2), False),
        ((6, 18), (7, 6), ConvGeometry((3, 2), (1, 1), (1, 0), (1, 1), 1), True),
        ((2, 2), (5, 4), ConvGeometry((3, 3), (1, 1), (1, 1), (1, 1), 2), False),
        ((4, 6), (3, 3), ConvGeometry((3, 2), (2, 1), (1, 0), (1, 1), 2), True),
        ((6, 4), (4, 3, 5), ConvGeometry((2, 1, 3), (1, 2, 1), (0, 1, 1), (2, 1, 1), 1), False),
    ],
    ids=["1d", "2d", "depthwise", "short", "3d"],
)
def test_conv(device, mode, channels, size, geometry, channels_last):
    x = torch.randn(2, channels[0], *size, device=device).to(DTYPES[mode])
    g = torch.randn(2, channels[1], *geometry.output_size(size), device=device).to(DTYPES[mode])
    if channels_last:
        x, g = (t.movedim(1, -1).contiguous().movedim(-1, 1) for t in (x, g))
    conv, shape = getattr(F, f"conv{len(size)}d"), geometry.weight_shape(*channels)
    truth = loop(lambda x, w: conv(x, w, None, *geometry[1:]), shape, x, g)
    check_layer("conv", x, g, (geometry,), truth, mode)


@pytest.mark.parametrize(
    "shape", [(90, 3, 4, 5), (1, 1, 65, 600)], ids=["split batch", "two bands of tiles"]
)
def test_packed_sums(device, shape):
    B, T, d, p = shape
    a, g = (torch.randn(B, T, n, device=device) for n in (d, p))
    factors = torch.rand(B, device=device)
    total = torch.tensordot(factors.double(), loop(F.linear, (p, d), a, g), 1)
    assert_near(run("linear_clipped_sum", a, g, factors, None), total)


def test_single_rows_are_clipped_to_fp32_rounding(device, mode):
    # Equal entries round the same way, so no error averages out.
    for value in (1 + 2.0**-11 + 1e-6, 1.2345, 77.7):
        a = torch.full((1, 1, 24), value, device=device).to(DTYPES[mode])
        factors = run("linear_ghost_norms", a, a).rsqrt()
        assert abs(run("linear_clipped_sum", a, a, factors, None).double().norm() - 1) < 1e-6


@pytest.mark.parametrize("T", [2, 18])
@pytest.mark.parametrize("gap", [0, 1e-4, 1e-2])
def test_cancelling_rows_are_marked_and_formed_alike_for_norm_and_sum(device, mode, gap, T):
    # Either side of a TF32 rounding boundary, where plain TF32 would pull the rows apart.
    a = 1 + 2.0**-11 + torch.tensor([1e-6 + gap, -1e-6], device=device)[None, :, None]
    g = 64 * torch.cat([a[:, :1], -a[:, 1:]], 1)
    a, g = (x.repeat(1, T // 2, 40).to(DTYPES[mode]) for x in (a, g))
    for norms in (KERNELS, reference.KERNELS):
        marks = norms["linear_ghost_norms"].run(a, g), norms["linear_stream_norms"].run(a, g, None)
        assert all(mark < 0 for mark in marks)
        form = norms["linear_formed"].run
        squares = form(a, g, None, torch.ones(1, device=device), None)
        factors = squares.rsqrt().nan_to_num(0, 0)
        total = form(a, g, None, factors, torch.zeros(40, 40, device=device))
        assert abs(total.double().norm() - factors.sign()) < 1e-5


@pytest.mark.parametrize("T", [1, 20])
def test_tiny_factors_do_not_underflow_fp16(device, T):
    a = torch.ones(1, T, 4, dtype=torch.half, device=device)
    total = run("linear_clipped_sum", a, a, torch.tensor([4e-8], device=device), None)
    assert_near(total, torch.full((4, 4), T * 4e-8, device=device))


@pytest.mark.parametrize("T", [1, 2])
def test_underflowing_rows_are_not_underestimated(device, T):
    a, g = torch.full((1, T, 8), 1e-25, device=device), torch.full((1, T, 8), 1e15, device=device)
    assert run("linear_ghost_norms", a, g).abs() >= squared_norms(g.double().mT @ a.double())


def test_what_the_kernels_cannot_take_is_declined():
    a = torch.ones(1, 1, 1)
    assert not KERNELS["linear_ghost_norms"].accepts(a.double(), a.double())
    assert not KERNELS["linear_ghost_norms"].accepts(a, a.half())
    assert not KERNELS["linear_ghost_norms"].accepts(a.expand(1, 1, 2**30), a)
    image = torch.empty(1, 1, 2**15, 2**15, device="meta")
    geometry = ConvGeometry((1, 1), (1, 1), (0, 0), (1, 1), 1)
    assert not KERNELS["conv_ghost_norms"].accepts(image, image, geometry)
