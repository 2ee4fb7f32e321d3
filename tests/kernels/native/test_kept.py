import math

import pytest
import torch

from fastdp.kernels import numerics

SHAPES = [(), (15,), (16,), (3, 11), (257,), (1025,), (2, 3, 1400)]


def make(native, samples, dtype=torch.float32, shapes=SHAPES):
    grads = [native.randn(samples, *shape, dtype=dtype) for shape in shapes]
    return grads, native.randn(samples).abs()


def check_norms(native, grads):
    truth = [grad.double().reshape(len(grad), -1).square().sum(1) for grad in grads]
    native.check(native.kept_norms(grads), torch.stack(truth))


def check_sums(native, grads, factors, outs=None):
    before = [out.double() for out in outs] if outs else [torch.tensor(0.0)] * len(grads)
    sums = native.kept_clipped_sums(grads, factors, outs)
    assert outs is None or all(total is out for total, out in zip(sums, outs, strict=True))
    for total, start, grad in zip(sums, before, grads, strict=True):
        terms = grad.double().movedim(0, -1) * factors.double()
        native.check(total, start + terms.sum(-1), start.abs() + terms.abs().sum(-1))


@pytest.mark.parametrize("samples", [1, 5, 35, 70, 290])
def test_norms_and_sums(native, dtype, samples):
    grads, factors = make(native, samples, dtype, SHAPES if samples < 50 else SHAPES[:5])
    check_norms(native, grads)
    check_sums(native, grads, factors)
    check_sums(native, grads, factors, [native.randn(*grad.shape[1:]) for grad in grads])


def test_any_strides(native, dtype):
    grads, factors = make(native, 3, dtype, [(4, 5), (7,), (6, 2)])
    grads = [grads[0].mT, native.with_gaps(grads[1]), grads[2][:1].expand(3, 6, 2)]
    outs = [
        native.randn(4, 5).T,
        native.with_gaps(native.randn(7)),
        native.randn(13)[1:].view(6, 2),
    ]
    check_norms(native, grads)
    check_sums(native, grads, native.with_gaps(factors), outs)


def test_more_tensors_than_one_launch_holds(native):
    grads, factors = make(native, 2, shapes=[(1 + 37 * n % 300,) for n in range(200)])
    check_norms(native, grads)
    check_sums(native, grads, factors)


def test_two_sums_into_one_buffer(native):
    grads, factors = make(native, 3, shapes=[(40,), (40,)])
    out = native.randn(40)
    expected = sum(native.kept_clipped_sums(grads, factors, None), out)
    native.kept_clipped_sums(grads, factors, [out, out])
    assert torch.equal(out, expected)


def test_long_sums_of_equal_terms_do_not_drift(native):
    check_norms(native, [native.tensor([[0.1], [1.7]]).repeat(1, 1 << 18)])
    check_sums(native, [native.tensor([[0.1, 1.7]]).repeat(20_000, 1)], native.tensor([1] * 20_000))


def test_every_16_bit_value_is_read_exactly(native):
    bits = torch.arange(-(2**15), 2**15, device=native.device).short()
    for values in (bits.view(torch.bfloat16), bits.view(torch.float16)):
        (total,) = native.kept_clipped_sums([values[None]], native.tensor([1]), None)
        torch.testing.assert_close(total, values.float(), rtol=0, atol=0, equal_nan=True)


def test_a_non_finite_sample_adds_exactly_zero(native, dtype, non_finite):
    grads, factors = make(native, 6, dtype, SHAPES[1:6])
    factors[[1, 5]] = 0
    clean_norms, clean = native.kept_norms(grads), native.kept_clipped_sums(grads, factors, None)
    for grad in grads:
        grad[[1, 5], -1] = non_finite
    norms = native.kept_norms(grads)
    assert not norms[:, [1, 5]].isfinite().any()
    assert torch.equal(norms[:, [0, 2, 3, 4]], clean_norms[:, [0, 2, 3, 4]])
    assert all(map(torch.equal, native.kept_clipped_sums(grads, factors, None), clean))
    assert not any(total.any() for total in native.kept_clipped_sums(grads, factors * 0, None))


@pytest.mark.parametrize("parts", [1, 300])
def test_clip_factors(native, parts):
    squares = native.randn(parts, 300).square() * native.randn(300).mul(4).exp() / parts
    factors, norms = native.clip_factors(native.with_gaps(squares), 0.7)
    truth = squares.double().sum(0).sqrt()
    native.check(norms, truth, roundings=2)
    native.check(factors, (0.7 / truth).clamp(max=1), roundings=4)


def test_clip_factors_at_the_edges(native):
    squares = [[0, 4, math.nan, math.inf, -1, 3e38, math.inf], [0, 0, 1, 1, 0, 3e38, -math.inf]]
    factors, norms = native.clip_factors(native.tensor(squares), 1.0)
    assert factors.tolist() == [1, 0.5, 0, 0, 0, 0, 0]
    assert norms[:2].tolist() == [0, 2] and not norms[2:].isfinite().any()
    (factor,), _ = native.clip_factors(native.tensor([[0]]), 1e-20)
    assert factor.item() == pytest.approx(1e-20 / numerics.total_floor(torch.float32) ** 0.5)


@pytest.mark.parametrize("max_norm", [1e-30, 1e-12, 1.0])
def test_the_bound_holds_through_underflow_and_overflow(native, max_norm):
    for exponent in range(-42, 38, 3):
        grads = [native.randn(1, 500) * 10.0**exponent]
        factors, _ = native.clip_factors(native.kept_norms(grads), max_norm)
        (total,) = native.kept_clipped_sums(grads, factors, None)
        assert total.double().norm() <= max_norm * (1 + 1e-6), exponent


def test_a_batch_past_65535(native):
    grads, factors = make(native, 65_600, shapes=[(3,)])
    check_norms(native, grads)
    check_sums(native, grads, factors)
    native.check(native.clip_factors(factors[None], 1.0)[1], factors.double().sqrt())


def test_repeats(native):
    grads, factors = make(native, 13)
    native.check_repeats(
        lambda: (native.kept_norms(grads), native.kept_clipped_sums(grads, factors, None))
    )


def test_what_is_left_to_other_backends(native):
    grads, factors = make(native, 2, torch.float64)
    assert not native.accepts("kept_norms", grads)
    assert not native.accepts("kept_clipped_sums", grads, factors.double(), None)
    assert not native.accepts("clip_factors", factors[None].double(), 1.0)
    assert native.accepts("kept_norms", [native.randn(1, (1 << 18) + 1)]) != native.is_gpu


def test_each_tensor_with_factors_of_its_own(native):
    grads, _ = make(native, 3, shapes=[(1 + n % 7,) for n in range(200)])
    factors = native.randn(3, len(grads))
    sums = native.kept_clipped_sums(grads, factors, None)
    for total, grad, own in zip(sums, grads, factors.T, strict=True):
        terms = grad.double().T * own.double()
        native.check(total, terms.sum(1), terms.abs().sum(1))
