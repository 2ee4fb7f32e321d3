"""Per-sample gradients that are held in full, `[B, ...]`, many tensors to a call."""

import torch
from torch import Tensor

from fastdp.kernels import factor_rows, numerics, tensor_cores
from fastdp.kernels.reference.factors import selected
from fastdp.kernels.reference.precision import widen


def row_squares(rows: Tensor) -> Tensor:
    """Sums of squares over the last axis."""
    if tensor_cores.takes(rows) and not rows.is_cpu:
        # `vector_norm` widens as it reads. An fp32 copy could take most of the GPU's memory.
        return torch.linalg.vector_norm(rows, dim=-1, dtype=torch.float32).square()
    # Not `vector_norm`: on a CPU it adds in sequence, and loses 1e-4 over a million elements.
    return widen(rows).square().sum(-1)


def kept_norms(grads: list[Tensor]) -> Tensor:
    """‖gᵢ‖² for each of N tensors, which share a dtype and may have any strides: `[N,B]`."""
    return torch.stack([row_squares(grad.reshape(len(grad), -1)) for grad in grads])


def _weighted_sum(grad: Tensor, factors: Tensor) -> Tensor:
    on_cores = grad.dtype == torch.bfloat16 and tensor_cores.takes(grad)
    rows = selected(grad, factors, widened=not on_cores).reshape(len(grad), -1)
    if not on_cores:
        return factors @ rows
    # Three bf16 parts hold a factor exactly, and one product reads the gradients for all three.
    parts = torch.stack(tensor_cores.bf16_parts(factors))
    return tensor_cores.product(parts, rows).sum(0)


def kept_clipped_sums(
    grads: list[Tensor], factors: Tensor, outs: list[Tensor] | None
) -> list[Tensor]:
    """Σ cᵢgᵢ for each tensor, added to `outs` (any strides) or else as new contiguous tensors.

    The factors are those of `factor_rows`.
    """
    sums = [
        _weighted_sum(grad, factor_rows.of_entry(factors, n)).reshape(grad.shape[1:])
        for n, grad in enumerate(grads)
    ]
    if outs is None:
        return sums
    return [out.add_(total) for out, total in zip(outs, sums, strict=True)]


def clip_factors(squares: Tensor, max_norm: float) -> tuple[Tensor, Tensor]:
    """From the parts `[N,B]` of the squared norms: min(1, C/‖gᵢ‖) and ‖gᵢ‖, each `[B]`.

    The factor is zero where the squared norm is negative or not finite, and where it would be
    subnormal and so might have been rounded far up.
    """
    total = squares.sum(0)
    factors = (max_norm / (total + numerics.total_floor(total.dtype)).sqrt()).clamp(max=1)
    usable = (total >= 0) & (factors >= torch.finfo(factors.dtype).tiny)
    return torch.where(usable, factors, 0), total.sqrt()
