"""Runs Triton kernels with no fallback, and gives the float64 truth that they are held to."""

import contextlib

import torch

from fastdp.kernels.triton import KERNELS

EXACT = 2e-6


@contextlib.contextmanager
def running():
    """Deterministic mode fills new tensors with NaN, so a value that is never written shows."""
    before = torch._C._get_deterministic_algorithms()
    # The public switch imports the compiler, which takes seconds.
    torch._C._set_deterministic_algorithms(True)
    try:
        yield
    finally:
        torch._C._set_deterministic_algorithms(before)


def run(name, *args):
    assert KERNELS[name].accepts(*args)
    with running():
        return KERNELS[name].run(*args)


def tensor_core_error(result, terms):
    """The tolerance for a sum of so many terms. A GPU truncates as it adds, and NumPy does not."""
    return EXACT + terms * 2.0**-27 * result.is_cuda


def loop(forward, shape, x, g):
    """Each sample's gradient of the weight in `forward(x, weight)`, by float64 autograd."""
    weight = torch.zeros(shape, dtype=torch.float64, device=x.device, requires_grad=True)
    x = x.double() if x.is_floating_point() else x
    pairs = zip(x.split(1), g.double().split(1), strict=True)
    return torch.stack(
        [torch.autograd.grad(forward(xi, weight), weight, gi)[0] for xi, gi in pairs]
    )


def squared_norms(grads):
    return grads.double().reshape(len(grads), -1).square().sum(1)


def assert_near(actual, expected, tolerance=EXACT, dtype=torch.float32):
    assert actual.shape == expected.shape and actual.dtype == dtype
    assert (actual - expected).norm() <= tolerance * expected.norm()


def transposed(*shape, device):
    """A random buffer whose first axis is its contiguous one."""
    return torch.randn(shape[::-1], device=device).permute(*range(len(shape))[::-1])
