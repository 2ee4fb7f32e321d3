"""The norm of some tensors, with the range of float64 on any device."""

import math
from collections.abc import Iterable

import torch
from torch import Tensor

from fastdp.kernels.numerics import wide


def _norm(tensor: Tensor) -> float:
    if tensor.is_cpu:
        return torch.linalg.vector_norm(tensor, dtype=torch.float64).item()
    # Some devices have no float64, and a model's gradients are too large to move.
    largest = tensor.abs().max().item() if tensor.numel() else 0.0
    if not 0 < largest < math.inf:
        return largest
    dtype = wide(tensor.dtype)
    scale = max(largest, torch.finfo(dtype).tiny)
    return scale * torch.linalg.vector_norm(tensor.to(dtype) / scale).item()


def norm(tensors: Iterable[Tensor]) -> float:
    """The root of the sum of the squares of all their elements. It waits for the device."""
    norms = [_norm(tensor) for tensor in tensors]
    # `hypot` lets an infinity hide a NaN.
    return math.nan if any(map(math.isnan, norms)) else math.hypot(*norms)
