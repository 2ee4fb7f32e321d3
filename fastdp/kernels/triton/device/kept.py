# ruff: noqa: ANN001, ANN201, ANN202
# mypy: ignore-errors
"""Norms and clipped sums of per-sample gradients that are held in full, N tensors a launch.

Each tensor is `[B, size]` with contiguous rows. Its entry starts `(address, sample stride, size)`.
In an ALIGNED launch, addresses are multiples of 16 and strides of 8.
"""

import triton
import triton.language as tl

from fastdp.kernels.triton.device.norms import strided_total
from fastdp.kernels.triton.device.table import (
    aligned_count,
    aligned_pointer,
    entry_at,
    find_entry,
    pointer,
)


@triton.jit
def _rows(entry, like, ALIGNED: tl.constexpr):
    if ALIGNED:
        start, stride = aligned_pointer(entry, like), aligned_count(entry + 1)
    else:
        start, stride = pointer(entry, like), tl.load(entry + 1)
    return start, stride


@triton.jit
def _squares(start, places, count):
    values = tl.load(start + places, places < count, other=0.0).to(tl.float32)
    return values * values


@triton.jit(do_not_specialize=["tensors", "B"])
def piece_squares(
    table, tensors, like, squares, B,
    PIECE: tl.constexpr, TILE: tl.constexpr, ALIGNED: tl.constexpr,
):  # fmt: skip
    """The terms of ‖gᵢ‖², `[pieces, B]`. One program takes PIECE values of one sample."""
    program = tl.program_id(0).to(tl.int64)
    entry, piece = find_entry(table, tensors, 4, program // B)
    start, stride = _rows(entry, like, ALIGNED)
    start += program % B * stride + piece * PIECE
    count = tl.minimum(tl.load(entry + 2) - piece * PIECE, PIECE).to(tl.int32)
    whole = count // 8 * 8
    terms = tl.zeros((TILE,), tl.float32)
    for first in range(0, whole, TILE):
        terms += _squares(start, first + tl.arange(0, TILE), whole)
    rest = _squares(start, whole + tl.arange(0, 8), count)
    tl.store(squares + program, tl.sum(terms) + tl.sum(rest))


@triton.jit(do_not_specialize=["B"])
def add_pieces(table, squares, out, B, PIECE: tl.constexpr):
    """‖gᵢ‖² from its terms `[pieces, B]`, into the row of `out [N,B]` that ends the entry.

    One program takes one sample of one tensor.
    """
    program = tl.program_id(0).to(tl.int64)
    entry, first = entry_at(table, program // B, 4)
    sample = program % B
    pieces = tl.cdiv(tl.load(entry + 2), PIECE).to(tl.int32)
    total = strided_total(squares + first * B + sample, pieces, B)
    tl.store(out + tl.load(entry + 3) * B + sample, total)


@triton.jit(do_not_specialize=["tensors", "B"])
def weighted_sums(
    table, tensors, like, factors, B,
    SAMPLES: tl.constexpr, TILE: tl.constexpr, ALIGNED: tl.constexpr, CHANNELS_LAST: tl.constexpr,
):  # fmt: skip
    """Σ cᵢgᵢ `[size]`. Entries go on `(address of the sum, whether to add to it, taps, channels,
    where its factors start)`.

    One program takes TILE values of every sample of one tensor. If ALIGNED, so are size and sum.
    If CHANNELS_LAST, gᵢ is `[p, taps, channels]` and the sum is `[p, channels, taps]`.
    """
    entry, piece = find_entry(table, tensors, 8, tl.program_id(0))
    factors += tl.load(entry + 7)
    grads, stride = _rows(entry, like, ALIGNED)
    if ALIGNED:
        size, out = aligned_count(entry + 2), aligned_pointer(entry + 3, factors)
    else:
        size, out = tl.load(entry + 2), pointer(entry + 3, factors)
    places = piece * TILE + tl.arange(0, TILE)
    inside = places < size
    terms = tl.zeros((SAMPLES, TILE), tl.float32)
    for first in range(0, B, SAMPLES):
        samples = (first + tl.arange(0, SAMPLES))[:, None]
        factor = tl.load(factors + samples, samples < B, other=0.0)
        pointers = grads + samples * stride + places[None, :]
        values = tl.load(pointers, (samples < B) & inside[None, :], other=0.0).to(tl.float32)
        terms += tl.where(factor != 0, factor * values, 0.0)
    if CHANNELS_LAST:
        taps, channels = tl.load(entry + 5), tl.load(entry + 6)
        row, channel = places // channels, places % channels
        places = (row // taps * channels + channel) * taps + row % taps
    before = tl.load(out + places, inside & (tl.load(entry + 4) != 0), other=0.0)
    tl.store(out + places, before + tl.sum(terms, 0), inside)
