"""Kept per-sample gradients, all in one launch. `reference/kept.py` specifies each function."""

import torch
from torch import Tensor

from fastdp.kernels.triton.launch import cdiv, launch
from fastdp.kernels.triton.table import tensor_table

_PIECE, _TILE = 16_384, 128


def _rows(grad: Tensor) -> Tensor:
    """`[B, size]` with contiguous rows: a view where there is one."""
    flat = grad.reshape(len(grad), -1)
    return flat if flat.stride(1) == 1 else flat.contiguous()


def _entry(rows: Tensor) -> tuple[int, int, int]:
    return rows.data_ptr(), rows.stride(0), rows.shape[1]


def kept_norms(grads: list[Tensor]) -> Tensor:
    flats = [_rows(grad) for grad in grads]
    N, B, like = len(flats), len(flats[0]), flats[0].new_empty(0)
    pieces = [cdiv(flat.shape[1], _PIECE) for flat in flats]
    table = tensor_table([_entry(flat) for flat in flats], pieces, like.device)
    squares = like.new_empty((sum(pieces), B), dtype=torch.float32)
    launch(
        "kept.piece_squares", squares.numel(), like.device, table, N, like, squares, B,
        PIECE=_PIECE, TILE=2048,
    )  # fmt: skip
    if len(squares) == N:
        return squares
    out = squares.new_empty(N, B)
    launch("kept.add_pieces", N * B, like.device, table, squares, out, B, PIECE=_PIECE, num_warps=1)
    return out


def kept_clipped_sums(
    grads: list[Tensor], factors: Tensor, outs: list[Tensor] | None
) -> list[Tensor]:
    flats = [_rows(grad) for grad in grads]
    sums, entries = [], []
    for i, grad in enumerate(grads):
        in_place = outs is not None and outs[i].is_contiguous()
        sums.append(outs[i] if outs and in_place else factors.new_empty(grad.shape[1:]))
        entries.append((*_entry(flats[i]), sums[i].data_ptr(), int(in_place)))
    pieces = [cdiv(flat.shape[1], _TILE) for flat in flats]
    table = tensor_table(entries, pieces, factors.device)
    launch(
        "kept.weighted_sums", sum(pieces), factors.device, table, len(flats), flats[0].new_empty(0),
        factors.contiguous(), len(factors), SAMPLES=16, TILE=_TILE,
    )  # fmt: skip
    if outs is None:
        return sums
    return [out if out is total else out.add_(total) for out, total in zip(outs, sums, strict=True)]
