import pytest
import torch
import torch.nn.functional as F

EPS = 1e-5


def layer_norm(x, weight, bias):
    return F.layer_norm(x, weight.shape, weight, bias, EPS)


def rms_norm(x, weight, bias):
    return F.rms_norm(x, weight.shape, weight, EPS) + bias


def group_norm(x, weight, bias):
    # Written out, as torch's own backward loses digits to a large mean even in float64.
    groups = F.layer_norm(x.reshape(2, -1), (x.numel() // 2,), eps=EPS)
    return groups.view(x.shape) * weight[:, None] + bias[:, None]


@pytest.fixture(params=[layer_norm, rms_norm, group_norm])
def layer(request):
    return request.param


def make(layer, shape, dtypes=(torch.float32,) * 3):
    """`shape` is samples, rows or pixels, and an even number of features."""
    x, g, weight = torch.randn(shape), torch.randn(shape), torch.randn(shape[2])
    if layer is group_norm:
        x, g = x.mT.contiguous(), g.mT.contiguous()
    return [tensor.to(dtype) for tensor, dtype in zip((x, g, weight), dtypes, strict=True)]


def run(native, layer, *tensors):
    if layer is group_norm:
        return native.group_norm_backward(*tensors, 2, EPS)
    return native.row_norm_backward(*tensors, EPS, layer is layer_norm)


def true_grads(layer, x, g, weight):
    grads = []
    for sample, out in zip(x.double(), g.double(), strict=True):
        leaves = [t.clone().requires_grad_() for t in (sample, weight.double(), weight.double())]
        grads.append(torch.autograd.grad(layer(*leaves), leaves, out))
    return [torch.stack(parts) for parts in zip(*grads, strict=True)]


def check(native, layer, x, g, weight):
    results = run(native, layer, x, g, weight)
    assert [result.dtype for result in results] == [x.dtype, torch.float32, torch.float32]
    for result, truth in zip(results, true_grads(layer, x, g, weight), strict=True):
        assert result.is_contiguous()
        native.check(result, truth, truth.abs().max())


@pytest.mark.parametrize(
    "shape", [(3, 1, 14), (2, 7, 16), (3, 70, 34), (2, 3, 1100), (1, 2000, 10), (40, 2, 6)]
)
def test_matches_one_sample_at_a_time(native_cpu, layer, dtype, shape):
    check(native_cpu, layer, *make(layer, shape, (dtype,) * 3))


def test_mixed_dtypes_and_strides(native_cpu, layer):
    for dtypes in (
        (torch.bfloat16, torch.float32, torch.float32),
        (torch.float32, torch.float16, torch.bfloat16),
    ):
        check(native_cpu, layer, *map(native_cpu.with_gaps, make(layer, (3, 9, 22), dtypes)))


@pytest.mark.parametrize("mean", [100, -1e4, 1e6])
def test_a_large_mean(native_cpu, layer, mean):
    x, g, weight = make(layer, (2, 37, 250))
    check(native_cpu, layer, x + mean, g, weight)


@pytest.mark.parametrize("value", [0, 1e-30, 0.1])
def test_a_constant_input(native_cpu, layer, value):
    x, g, weight = make(layer, (2, 5, 22))
    dx, weight_grads, _ = run(native_cpu, layer, x.fill_(value), g, weight)
    truth = true_grads(layer, x, g, weight)
    native_cpu.check(dx, truth[0], truth[0].abs().max())
    native_cpu.check(weight_grads, truth[1], g.abs().max())


@pytest.mark.parametrize("operand", [0, 1])
def test_a_non_finite_sample_stays_apart(native_cpu, layer, dtype, non_finite, operand):
    tensors = make(layer, (3, 5, 22), (dtype,) * 3)
    clean = run(native_cpu, layer, *tensors)
    tensors[operand][1, -1, -1] = non_finite
    results = run(native_cpu, layer, *tensors)
    assert not results[0][1].isfinite().all() and not results[1][1].isfinite().all()
    assert all(torch.equal(a[::2], b[::2]) for a, b in zip(results, clean, strict=True))


def test_repeats(native_cpu, layer):
    tensors = make(layer, (3, 300, 64))
    native_cpu.check_repeats(lambda: run(native_cpu, layer, *tensors))
