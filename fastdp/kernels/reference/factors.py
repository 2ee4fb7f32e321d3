"""Applying clip factors to tensors whose first axis is the sample."""

import torch
from torch import Tensor

from fastdp.kernels.reference.precision import widen


def _along_samples(factors: Tensor, tensor: Tensor) -> Tensor:
    return factors.reshape(-1, *[1] * (tensor.dim() - 1))


def selected(tensor: Tensor, factors: Tensor, widened: bool = True) -> Tensor:
    """Zeroes the samples whose factor is zero. Multiplying would not do, since 0·NaN is NaN."""
    # Checking for zero factors can save a copy, but on an accelerator it would make the host wait.
    if not (factors.is_cpu and bool(factors.all())):
        tensor = torch.where(_along_samples(factors, tensor) != 0, tensor, 0)
    return widen(tensor) if widened else tensor


def scaled(tensor: Tensor, factors: Tensor) -> Tensor:
    """cᵢ·tensorᵢ in the factors' wide dtype, so that the product is not rounded to 16 bits."""
    return selected(tensor, factors, widened=False) * _along_samples(factors, tensor)


def scale_smaller(
    a: Tensor, g: Tensor, factors: Tensor, widened: bool = True
) -> tuple[Tensor, Tensor]:
    """Multiplies the smaller of `a` and `g` by the factors, and returns both for Σ cᵢGᵢᵀAᵢ.

    The scaled one has the wide dtype, and so has the other if `widened`. In both, samples whose
    factor is zero are zeroed.
    """
    if a.numel() < g.numel():
        return scaled(a, factors), selected(g, factors, widened)
    return selected(a, factors, widened), scaled(g, factors)
