"""Kept per-sample gradients, many to a launch. `reference/kept.py` specifies each function."""

from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor

from fastdp.kernels import alignment
from fastdp.kernels.triton import configs
from fastdp.kernels.triton.launch import cdiv, launch
from fastdp.kernels.triton.table import tensor_tables

_PIECE = 16_384


def _memory_order(grad: Tensor) -> list[int]:
    """Returns the axes after the first, ordered from the largest stride to the smallest."""
    axes = range(grad.dim() - 1)
    return list(axes) if grad.is_contiguous() else sorted(axes, key=lambda i: -grad.stride(i + 1))


def _rows(grad: Tensor, order: Sequence[int]) -> Tensor:
    """Flattens `grad` to `[B, size]` with contiguous rows, without a copy where possible."""
    flat = grad.permute(0, *(axis + 1 for axis in order)).reshape(len(grad), -1)
    return flat if flat.stride(1) == 1 else flat.contiguous()


def _entry(rows: Tensor) -> tuple[int, int, int]:
    return rows.data_ptr(), rows.stride(0) if len(rows) > 1 else 0, rows.shape[1]


def _takes_vectors(rows: Tensor) -> bool:
    """Whether to read `rows` with 16-byte loads. Small fp32 tensors do not, to share a launch."""
    address, stride, size = _entry(rows)
    worth_it = rows.itemsize == 2 or size >= configs.LARGE_KEPT
    return worth_it and address % alignment.BYTES == 0 and stride % 8 == 0


def kept_norms(grads: list[Tensor]) -> Tensor:
    flats = [_rows(grad, _memory_order(grad)) for grad in grads]
    N, B, like = len(flats), len(flats[0]), flats[0].new_empty(0)
    launches = defaultdict(list)
    for i, flat in enumerate(flats):
        launches[_takes_vectors(flat)].append(i)
    out = like.new_empty((N, B), dtype=torch.float32)
    described = [
        (
            [(*_entry(flats[i]), i) for i in members],
            [cdiv(flats[i].shape[1], _PIECE) for i in members],
        )
        for members in launches.values()
    ]
    tables = tensor_tables(described, like.device)
    for aligned, (members, pieces), table in zip(launches, described, tables, strict=True):
        squares = out if sum(pieces) == len(members) == N else out.new_empty(sum(pieces), B)
        launch(
            "kept.piece_squares", squares.numel(), like.device, table, len(members), like, squares,
            B, PIECE=_PIECE, TILE=4096 if aligned else 2048, ALIGNED=aligned,
        )  # fmt: skip
        if squares is not out:
            launch(
                "kept.add_pieces", len(members) * B, like.device, table, squares, out, B,
                PIECE=_PIECE, num_warps=1,
            )  # fmt: skip
    return out


def _destination(grad: Tensor, out: Tensor | None, factors: Tensor) -> tuple[Tensor, int]:
    """Returns the tensor that the kernel writes a sum to, and a number of taps.

    The taps are 0 unless `grad` is channels-last and the kernel must write it as channels-first.
    """
    order = _memory_order(grad)
    if out is not None and out.permute(order).is_contiguous():
        return out, 0
    if len(order) > 2 and order == [0, *range(2, len(order)), 1]:
        if out is None or not out.is_contiguous():
            out = factors.new_empty(grad.shape[1:])
        return out, grad.shape[3:].numel()
    return torch.empty_permuted(grad.shape[1:], order, dtype=factors.dtype, device=grad.device), 0


def kept_clipped_sums(
    grads: list[Tensor], factors: Tensor, outs: list[Tensor] | None
) -> list[Tensor]:
    flats, sums, launches = [], [], defaultdict(list)
    for i, grad in enumerate(grads):
        out = outs[i] if outs else None
        flat, (total, taps) = _rows(grad, _memory_order(grad)), _destination(grad, out, factors)
        size, address = flat.shape[1], total.data_ptr()
        aligned = _takes_vectors(flat) and size % 8 == 0 and address % alignment.BYTES == 0
        block = configs.kept_block(size if aligned else 0)
        entry = *_entry(flat), address, int(total is out), taps, grad.shape[2] if taps else 0
        launches[aligned, block, taps > 0].append(entry)
        flats.append(flat)
        sums.append(total)
    described = [
        (entries, [cdiv(entry[2], block.width) for entry in entries])
        for (_, block, _), entries in launches.items()
    ]
    tables = tensor_tables(described, factors.device)
    for kind, (entries, pieces), table in zip(launches, described, tables, strict=True):
        aligned, block, channels_last = kind
        launch(
            "kept.weighted_sums", sum(pieces), factors.device, table, len(entries),
            flats[0].new_empty(0), factors.contiguous(), len(factors), SAMPLES=block.height,
            TILE=block.width, ALIGNED=aligned, CHANNELS_LAST=channels_last, num_warps=block.warps,
        )  # fmt: skip
    if outs is None:
        return [total.contiguous() for total in sums]
    return [out if out is total else out.add_(total) for out, total in zip(outs, sums, strict=True)]


def clip_factors(squares: Tensor, max_norm: float) -> tuple[Tensor, Tensor]:
    N, B = squares.shape
    factors, norms = squares.new_empty(B), squares.new_empty(B)
    launch(
        "factors.clip_factors", cdiv(B, 32), squares.device, squares.contiguous(), factors, norms,
        N, B, max_norm, TILE=32,
    )  # fmt: skip
    return factors, norms
