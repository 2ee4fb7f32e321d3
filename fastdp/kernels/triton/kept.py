"""Kept per-sample gradients, many to a launch. `reference/kept.py` specifies each function."""

from collections import defaultdict
from typing import NamedTuple

import torch
from torch import Tensor

from fastdp.kernels import alignment, factor_rows
from fastdp.kernels.triton import configs
from fastdp.kernels.triton.launch import cdiv, launch
from fastdp.kernels.triton.table import tensor_tables

_PIECE = 16_384


class _Rows(NamedTuple):
    """A tensor as `[B, size]` with contiguous rows."""

    entry: tuple[int, int, int]  # Address, sample stride and size.
    # Whether to read it with 16-byte loads. Small fp32 tensors are not, to share a launch.
    takes_vectors: bool
    order: list[int] | None  # Its axes after the first by falling stride, if not as they come.
    held: Tensor


def _rows(grad: Tensor) -> _Rows:
    """Copies `grad` only if it has to."""
    samples, order = grad.shape[0], None
    stride = size = grad.numel() // samples
    if grad.dim() == 2 and grad.stride(1) == 1:
        stride = grad.stride(0)
    elif not grad.is_contiguous():
        order = sorted(range(grad.dim() - 1), key=lambda axis: -grad.stride(axis + 1))
        grad = grad.permute(0, *(axis + 1 for axis in order)).reshape(samples, -1)
        grad = grad if grad.stride(1) == 1 else grad.contiguous()
        stride = grad.stride(0)
    address, stride = grad.data_ptr(), stride if samples > 1 else 0
    worth_it = size >= configs.LARGE_KEPT or grad.itemsize == 2
    takes_vectors = worth_it and address % alignment.BYTES == 0 and stride % 8 == 0
    return _Rows((address, stride, size), takes_vectors, order, grad)


def kept_norms(grads: list[Tensor]) -> Tensor:
    flats = list(map(_rows, grads))
    N, B, like = len(flats), grads[0].shape[0], grads[0].new_empty(0)
    launches = defaultdict(list)
    for i, flat in enumerate(flats):
        launches[flat.takes_vectors].append(i)
    out = like.new_empty((N, B), dtype=torch.float32)
    described = [
        (
            [(*flats[i].entry, i) for i in members],
            [cdiv(flats[i].entry[2], _PIECE) for i in members],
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


def _destination(
    grad: Tensor, order: list[int] | None, out: Tensor | None, factors: Tensor
) -> tuple[Tensor, int]:
    """Returns the tensor that the kernel writes a sum to, and a number of taps.

    The taps are 0 unless `grad` is channels-last and the kernel must write it as channels-first.
    """
    if out is not None and (out if order is None else out.permute(order)).is_contiguous():
        return out, 0
    _, *shape = grad.shape
    if order is None:
        return factors.new_empty(*shape) if shape else factors.new_empty(()), 0
    if len(order) > 2 and order == [0, *range(2, len(order)), 1]:
        if out is None or not out.is_contiguous():
            out = factors.new_empty(shape)
        return out, grad.shape[3:].numel()
    return torch.empty_permuted(shape, order, dtype=factors.dtype, device=grad.device), 0


def kept_clipped_sums(
    grads: list[Tensor], factors: Tensor, outs: list[Tensor] | None
) -> list[Tensor]:
    flats, sums, launches = list(map(_rows, grads)), [], defaultdict(list)
    B, (factors, stride) = factors.shape[0], factor_rows.in_memory(factors)
    for i, (grad, flat) in enumerate(zip(grads, flats, strict=True)):
        out = outs[i] if outs else None
        total, taps = _destination(grad, flat.order, out, factors)
        size, address = flat.entry[2], total.data_ptr()
        aligned = flat.takes_vectors and size % 8 == 0 and address % alignment.BYTES == 0
        block = configs.kept_block(size if aligned else 0)
        entry = *flat.entry, address, total is out, taps, grad.shape[2] if taps else 0, i * stride
        launches[aligned, block, taps > 0].append(entry)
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
            grads[0].new_empty(0), factors, B, SAMPLES=block.height,
            TILE=block.width, ALIGNED=aligned, CHANNELS_LAST=channels_last, num_warps=block.warps,
        )  # fmt: skip
    if outs is None:
        return list(map(Tensor.contiguous, sums))
    return [out if out is total else out.add_(total) for out, total in zip(outs, sums, strict=True)]


def clip_factors(squares: Tensor, max_norm: float) -> tuple[Tensor, Tensor]:
    N, B = squares.shape
    factors, norms = squares.new_empty(B), squares.new_empty(B)
    launch(
        "factors.clip_factors", cdiv(B, 32), squares.device, squares.contiguous(), factors, norms,
        N, B, max_norm, TILE=32,
    )  # fmt: skip
    return factors, norms
