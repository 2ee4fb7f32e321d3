"""Linear and conv kernels against float64 autograd, one sample at a time."""

import pytest
import torch
import torch.nn.functional as F

from fastdp.kernels import reference
from fastdp.kernels.geometry import ConvGeometry
from fastdp.kernels.triton import KERNELS

pytest.importorskip("triton")
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning", "ignore::DeprecationWarning")

DTYPES = {"fp32": torch.float32, "tf32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.half}
EXACT, ONE_TF32_ROUNDING = 1e-5, 1e-3


@pytest.fixture(params=DTYPES)
def mode(request):
    torch.manual_seed(0)
    matmul, conv = torch.backends.cuda.matmul, torch.backends.cudnn.conv
    before = matmul.fp32_precision, conv.fp32_precision
    matmul.fp32_precision = conv.fp32_precision = "tf32" if request.param == "tf32" else "ieee"
    yield request.param
    matmul.fp32_precision, conv.fp32_precision = before


def run(name, *args):
    assert KERNELS[name].accepts(*args)
    return KERNELS[name].run(*args)


def loop(forward, shape, x, g):
    weight = torch.zeros(shape, dtype=torch.float64, device=x.device, requires_grad=True)
    pairs = zip(x.double().split(1), g.double().split(1), strict=True)
    return torch.stack(
        [torch.autograd.grad(forward(xi, weight), weight, gi)[0] for xi, gi in pairs]
    )


def assert_near(actual, expected, tolerance=EXACT):
    assert actual.shape == expected.shape and actual.dtype == torch.float32
    assert (actual - expected).norm() <= tolerance * expected.norm()


def check_layer(kind, x, g, extra, truth, mode, sum_tolerance=EXACT):
    """Sample 0 turns non-finite: its norms must say so, and nothing else may notice."""
    x[(0,) * x.dim()], g[(0,) * g.dim()] = float("nan"), float("inf")
    squares = truth.flatten(1).square().sum(1)
    ghost = run(f"{kind}_ghost_norms", x, g, *extra)
    assert_near(ghost[1:], squares[1:], EXACT + 3e-7 * g[0].numel() / truth.shape[1])
    grads, kept = run(f"{kind}_sample_grads", x, g, *extra)
    assert grads.is_contiguous() and not ghost[0].isfinite() and not kept[0].isfinite()
    assert_near(grads[1:], truth[1:], ONE_TF32_ROUNDING if mode == "tf32" else EXACT)
    assert_near(kept[1:], grads[1:].double().flatten(1).square().sum(1))
    factors = torch.rand(2 * len(x), device=x.device)[::2]
    factors[0] = 0
    total = torch.tensordot(factors.double(), truth, 1)
    assert_near(run(f"{kind}_clipped_sum", x, g, *extra, factors, None), total, sum_tolerance)
    out = torch.randn(total.shape[::-1], device=x.device).permute(*range(total.dim())[::-1])
    total += out
    assert run(f"{kind}_clipped_sum", x, g, *extra, factors, out) is out
    assert_near(out, total, sum_tolerance)


@pytest.mark.parametrize(
    "shape", [(19, 1, 70, 9), (3, 3, 1030, 5), (2, 67, 17, 131), (4, 97, 5, 3)], ids=str
)
def test_linear(device, mode, shape):
    B, T, d, p = shape
    a = torch.randn(T, B, 2 * d, device=device).to(DTYPES[mode]).transpose(0, 1)[..., ::2]
    g = torch.randn(B, p, T, device=device).to(DTYPES[mode]).mT
    truth = loop(F.linear, (p, d), a, g)
    for mask in (None, torch.randn(1, d, device=device).expand(p, d)):
        expected = (truth if mask is None else truth * mask).square().sum((1, 2))
        assert_near(run("linear_stream_norms", a, g, mask), expected, EXACT + 3e-6 * T)
    rounded = T == 1 and mode != "fp32"
    check_layer("linear", a, g, (), truth, mode, ONE_TF32_ROUNDING if rounded else EXACT)


@pytest.mark.parametrize(
    ("size", "geometry", "channels_last"),
    [
        ((21,), ConvGeometry((3,), (2,), (2,), (2,), 2), False),
        ((7, 6), ConvGeometry((3, 2), (1, 1), (1, 0), (1, 1), 1), True),
        ((4, 3, 5), ConvGeometry((2, 1, 3), (1, 2, 1), (0, 1, 1), (2, 1, 1), 2), True),
    ],
)
def test_conv(device, mode, size, geometry, channels_last):
    x = torch.randn(2, 6, *size, device=device).to(DTYPES[mode])
    g = torch.randn(2, 4, *geometry.output_size(size), device=device).to(DTYPES[mode])
    if channels_last:
        x, g = (t.movedim(1, -1).contiguous().movedim(-1, 1) for t in (x, g))
    conv = getattr(F, f"conv{len(size)}d")
    truth = loop(lambda x, w: conv(x, w, None, *geometry[1:]), geometry.weight_shape(6, 4), x, g)
    check_layer("conv", x, g, (geometry,), truth, mode)


@pytest.mark.parametrize("gap", [0, 1e-4, 1e-2])
def test_cancelling_rows_keep_the_bound_across_backends(device, mode, gap):
    # Either side of a TF32 rounding boundary, where plain TF32 would pull the rows apart.
    a = 1 + 2.0**-11 + torch.tensor([1e-6 + gap, -1e-6], device=device)[None, :, None]
    g = 50 * torch.cat([a[:, :1], -a[:, 1:]], 1) * 1.28
    a, g = (x.expand(1, 2, 40).to(DTYPES[mode]) for x in (a, g))
    for norms in (KERNELS, reference.KERNELS):
        ghost = norms["linear_ghost_norms"].run(a, g)
        for squares in (ghost, norms["linear_stream_norms"].run(a, g, None)):
            for sums in (KERNELS, reference.KERNELS):
                assert sums["linear_clipped_sum"].run(a, g, squares.rsqrt(), None).norm() < 1.0001


def test_tiny_factors_do_not_underflow_fp16(device):
    a = torch.ones(1, 1, 4, dtype=torch.half, device=device)
    total = run("linear_clipped_sum", a, a, torch.tensor([4e-8], device=device), None)
    assert_near(total, torch.full((4, 4), 4e-8, device=device), ONE_TF32_ROUNDING)


def test_underflowing_rows_are_not_underestimated(device):
    a, g = torch.full((1, 2, 8), 1e-25, device=device), torch.full((1, 2, 8), 1e15, device=device)
    assert run("linear_ghost_norms", a, g) >= (g.double().mT @ a.double()).square().sum()


def test_float64_is_refused():
    a = torch.ones(1, 1, 1, dtype=torch.float64)
    assert not KERNELS["linear_ghost_norms"].accepts(a, a)
