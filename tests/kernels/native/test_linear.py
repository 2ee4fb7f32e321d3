import pytest
import torch
import torch.nn.functional as F

from fastdp.kernels import numerics
from fastdp.kernels.native import extension, panels
from fastdp.kernels.reference import linear as reference


def true_squares(a, g):
    weight = a.new_zeros(g.shape[2], a.shape[2], dtype=torch.float64, requires_grad=True)
    grads = (
        torch.autograd.grad(F.linear(rows, weight), weight, out)[0]
        for rows, out in zip(a.double(), g.double(), strict=True)
    )
    return torch.stack([grad.square().sum() for grad in grads])


def diagonals(a, g):
    return (a.double().square().sum(2) * g.double().square().sum(2)).sum(1)


def check(native, a, g):
    s = (a.double().norm(dim=2) * g.double().norm(dim=2)).sum(1)
    expected = numerics.marked(true_squares(a, g), diagonals(a, g))
    native.check(native.linear_ghost_norms(a, g), expected, s * s / a.shape[1] ** 0.5, roundings=6)


def assert_exact_or_marked(norms, a, g):
    """A mark is minus an upper bound."""
    squares, is_marked = true_squares(a, g), norms < 0
    assert (norms.abs() >= squares * (1 - 1e-4)).all()
    assert (norms <= squares * (1 + 1e-4) + numerics.negligible(norms.dtype)).all()
    assert is_marked[squares < diagonals(a, g) / 5].all()


@pytest.mark.parametrize(("d", "p"), [(17, 33), (130, 64), (1025, 9), (7, 8300)])
def test_matches_one_sample_at_a_time(native, dtype, d, p):
    for rows in (1, 2, 3, 4, 5, 8) if native.is_gpu else (1, 2, 3, 4, 5, 8, 13, 16):
        check(native, native.randn(3, rows, d, dtype=dtype), native.randn(3, rows, p, dtype=dtype))


@pytest.mark.parametrize(
    ("rows", "d", "p"), [(17, 1, 5), (24, 193, 64), (61, 8, 777), (130, 400, 33)]
)
def test_long_sequences(native_cpu, rows, d, p):
    a, g = native_cpu.randn(rows, 3, d).transpose(0, 1), native_cpu.randn(3, rows, p + 3)[..., :p]
    check(native_cpu, a, g)
    native_cpu.check_repeats(lambda: native_cpu.linear_ghost_norms(a, g))
    clean, a[1, -1, -1] = native_cpu.linear_ghost_norms(a, g), torch.nan
    norms = native_cpu.linear_ghost_norms(a, g)
    assert norms[1] == -torch.inf
    assert torch.equal(norms[::2], clean[::2])


@pytest.mark.parametrize("width", [1, 200, 9000])
def test_long_sequences_that_cancel_are_marked(native_cpu, width):
    gap = torch.logspace(-8, -1, 12)[:, None, None]
    a = native_cpu.randn(12, 1, 1).repeat(1, 1, width) * (1 + gap * native_cpu.randn(12, 40, 1))
    g = native_cpu.randn(12, 1, 5) * torch.tensor([1, -1] * 20)[:, None]
    assert_exact_or_marked(native_cpu.linear_ghost_norms(a, g), a, g)


def test_any_strides(native, dtype):
    a, g = native.randn(3, 5, 70, dtype=dtype), native.randn(3, 5, 37, dtype=dtype)
    check(native, native.with_gaps(a), g.permute(2, 1, 0).contiguous().permute(2, 1, 0))
    check(native, a[:1].expand_as(a), g[:, :, :1].expand_as(g))


@pytest.mark.parametrize("width", [1, 2, 64, 1000, 9000])
@pytest.mark.parametrize("rows", [2, 8])
@pytest.mark.parametrize("equal_terms", [False, True])
def test_cancelling_rows_are_marked(native, dtype, width, rows, equal_terms):
    samples = 24
    a = native.randn(samples, 1, 1 if equal_terms else width).expand(-1, -1, width)
    gap = torch.logspace(-8, -1, samples, device=native.device)[:, None, None]
    a = (a * (1 + gap * native.randn(samples, rows, 1))).to(dtype)
    g = (native.randn(samples, 1, 5) * native.tensor([1, -1] * (rows // 2))[:, None]).to(dtype)
    norms = native.linear_ghost_norms(a, g)
    assert_exact_or_marked(norms, a, g)
    torch.testing.assert_close(norms, reference.linear_ghost_norms(a, g), rtol=1e-4, atol=0)


@pytest.mark.parametrize(("small", "large"), [(1e-25, 1e15), (1e-22, 1e17), (1e-41, 1e17)])
def test_underflow_is_never_too_small(native, small, large):
    a, g = native.randn(4, 3, 50) * small, native.randn(4, 3, 20) * large
    for pair in ((a, g), (g, a)):
        assert (native.linear_ghost_norms(*pair).abs() >= true_squares(*pair)).all()


def test_overflow_is_not_finite(native):
    a = native.randn(2, 3, 50) * 1e12
    assert not native.linear_ghost_norms(a, a).isfinite().any()


@pytest.mark.parametrize("operand", [0, 1])
def test_a_non_finite_sample_stays_apart(native, dtype, non_finite, operand):
    pair = [native.randn(4, 3, 45, dtype=dtype), native.randn(4, 3, 19, dtype=dtype)]
    clean = native.linear_ghost_norms(*pair)
    pair[operand][1, 2, -1] = non_finite
    norms = native.linear_ghost_norms(*pair)
    assert not norms[1].isfinite()
    assert torch.equal(norms[[0, 2, 3]], clean[[0, 2, 3]])


def test_a_batch_past_65535(native):
    a, g = native.randn(65_600, 1, 2), native.randn(65_600, 1, 3)
    squares = (a.double().square().sum(2) * g.double().square().sum(2)).flatten()
    native.check(native.linear_ghost_norms(a, g), squares)


def test_offsets_past_32_bits(native):
    # Only the pages that are written take up memory.
    far = torch.empty(2**31 + 64, dtype=torch.bfloat16, device=native.device)
    a = far.as_strided((3, 2, 20), (2**30, 20, 1)).copy_(native.randn(3, 2, 20))
    check(native, a, native.randn(3, 2, 9, dtype=a.dtype))


def test_repeats(native):
    a, g = native.randn(7, 8, 900), native.randn(7, 8, 700)
    native.check_repeats(lambda: native.linear_ghost_norms(a, g))


def test_leaves_long_sequences_and_float64(native):
    long = native.randn(2, 9 if native.is_gpu else 17, 4, dtype=torch.bfloat16)
    assert not native.accepts("linear_ghost_norms", long, long)
    assert not native.accepts("linear_ghost_norms", long[:, :2].double(), long[:, :2].double())


@pytest.mark.parametrize(
    "shape",
    [
        (2, 1, 1, 1),
        (70, 1, 20, 50),
        (9, 23, 97, 7),
        (3, 2, 200, 33),
        (40, 3, 400, 130),
        (3, 150, 1100, 7),
        (2, 150, 30, 430),
    ],
)
def test_the_clipped_sum(native_cpu, dtype, shape, monkeypatch):
    monkeypatch.setattr(panels, "SMALL_WORK", 1 << 30)  # Also where it would not be the fastest.
    native, (samples, rows, d, p) = native_cpu, shape
    a, g = (native.randn(samples, rows, width, dtype=dtype) for width in (d, p))
    factors, start = native.randn(samples).abs(), native.randn(p, d)
    weight = torch.zeros(p, d, dtype=torch.float64, requires_grad=True)
    for i in range(1, samples):
        F.linear(a[i].double(), weight).backward(g[i].double() * factors[i])
    scale = torch.einsum("b,btp,btd->pd", factors.double(), g.double().abs(), a.double().abs())
    a[0], g[0], factors[0] = torch.nan, torch.inf, 0
    native.check(native.linear_clipped_sum(a, g, factors, None), weight.grad, scale)
    spread = map(native.with_gaps, (a, g, factors))
    total = native.linear_clipped_sum(*spread, start.clone())
    native.check(total, weight.grad + start, scale + start.abs())
    native.check_repeats(lambda: native.linear_clipped_sum(a, g, factors, None))
    assert not native.linear_clipped_sum(a, g, 0 * factors, None).any()


def layers(native, dtype):
    shapes = [(3, 17, 33), (1, 130, 8), (8, 5, 64)]
    a = [native.with_gaps(native.randn(4, T, d, dtype=dtype)) for T, d, _ in shapes]
    g = [native.randn(4, T, p, dtype=dtype) for T, _, p in shapes]
    return a, g, [y.double().mT @ x.double() for x, y in zip(a, g, strict=True)]


def test_a_list_of_layers_has_the_norms_of_each(native, dtype):
    a, g, _ = layers(native, dtype)
    norms, biases = native.grouped_ghost_norms(a, g, [False, True, False])
    assert torch.equal(norms, torch.stack(list(map(native.linear_ghost_norms, a, g))))
    assert torch.equal(biases, g[1][:, 0].float())


def test_formed_gradients_have_the_same_values_in_norm_and_sum(native_cpu, dtype, non_finite):
    a, g, grads = layers(native_cpu, dtype)
    g[0][2], factors = non_finite, torch.tensor([0.0, 1.0, 0.0, 0.0])
    norms = native_cpu.grouped_formed(a, g, factors, None)
    outs = [torch.zeros(grad.shape[:0:-1]).T for grad in grads]
    native_cpu.grouped_formed(a, g, factors, outs)
    native_cpu.check_repeats(lambda: native_cpu.grouped_formed(a, g, factors, None))
    for own, out, grad, x, y in zip(norms, outs, grads, a, g, strict=True):
        native_cpu.check(out, grad[1], y[1].double().abs().T @ x[1].double().abs())
        native_cpu.check(own, factors * out.double().square().sum())


@pytest.mark.parametrize("caches", [(1, 1), (48 << 10, 128 << 10), (1 << 40, 1 << 40)])
def test_sums_with_the_blockings_of_other_caches(native_cpu, caches):
    a, g, factors = native_cpu.randn(5, 70, 30), native_cpu.randn(5, 70, 210), torch.rand(5)
    own = extension.compiled.caches()
    extension.compiled.assume_caches(*caches)
    try:
        total = native_cpu.linear_clipped_sum(a, g, factors, None)
    finally:
        extension.compiled.assume_caches(*own)
    a, g = a.double().flatten(0, 1), (g.double() * factors[:, None, None]).flatten(0, 1)
    native_cpu.check(total, g.T @ a, g.abs().T @ a.abs())
