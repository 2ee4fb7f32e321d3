"""Kept per-sample gradients. `reference/kept.py` specifies each function."""

import torch
from torch import Tensor

from fastdp.kernels.triton.factored import Operand
from fastdp.kernels.triton.launch import cdiv, launch

_PIECE, _TILE = 4096, 128


def _rows(grad: Tensor) -> Operand:
    flat = grad.reshape(len(grad), -1)
    return flat, 0, 0, flat.stride(0), flat.stride(1)


def _norms(grad: Tensor) -> Tensor:
    size = grad.numel() // len(grad)
    squares = grad.new_empty((len(grad), cdiv(size, _PIECE)), dtype=torch.float32)
    launch(
        "kept.piece_squares", squares.numel(), grad.device, _rows(grad), squares, size,
        squares.shape[1], PIECE=_PIECE, num_warps=8,
    )  # fmt: skip
    return squares[:, 0] if size <= _PIECE else squares.sum(1)


def kept_norms(grads: list[Tensor]) -> Tensor:
    return torch.stack([_norms(grad) for grad in grads])


def _clipped_sum(grad: Tensor, factors: Tensor, out: Tensor | None) -> Tensor:
    if out is not None and not out.is_contiguous():
        return out.add_(_clipped_sum(grad, factors, None))
    total = grad.new_empty(grad.shape[1:], dtype=torch.float32) if out is None else out
    launch(
        "kept.weighted_sum", cdiv(total.numel(), _TILE), grad.device, _rows(grad), factors, total,
        len(grad), total.numel(), ADD=out is not None, SAMPLES=8, TILE=_TILE,
    )  # fmt: skip
    return total


def kept_clipped_sums(
    grads: list[Tensor], factors: Tensor, outs: list[Tensor] | None
) -> list[Tensor]:
    factors = factors.contiguous()
    return [_clipped_sum(grad, factors, outs[i] if outs else None) for i, grad in enumerate(grads)]
