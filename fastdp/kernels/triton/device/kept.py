# ruff: noqa: ANN001, ANN201
# mypy: ignore-errors
"""Norms and clipped sums of per-sample gradients that are held in full, N tensors a launch.

Each tensor is `[B, size]` with contiguous rows. Its entry starts `(address, sample stride, size)`.
"""

import triton
import triton.language as tl

from fastdp.kernels.triton.device.norms import strided_total
from fastdp.kernels.triton.device.table import entry_at, find_entry, pointer


@triton.jit(do_not_specialize=["tensors", "B"])
def piece_squares(table, tensors, like, squares, B, PIECE: tl.constexpr, TILE: tl.constexpr):
    """The terms of ‖gᵢ‖², `[pieces, B]`. One program takes PIECE values of one sample."""
    program = tl.program_id(0).to(tl.int64)
    entry, piece = find_entry(table, tensors, 3, program // B)
    start = pointer(entry, like) + program % B * tl.load(entry + 1) + piece * PIECE
    count = tl.minimum(tl.load(entry + 2) - piece * PIECE, PIECE).to(tl.int32)
    terms = tl.zeros((TILE,), tl.float32)
    for first in range(0, count, TILE):
        places = first + tl.arange(0, TILE)
        values = tl.load(start + places, places < count, other=0.0).to(tl.float32)
        terms += values * values
    tl.store(squares + program, tl.sum(terms))


@triton.jit(do_not_specialize=["B"])
def add_pieces(table, squares, out, B, PIECE: tl.constexpr):
    """‖gᵢ‖² `[N,B]` from its terms `[pieces, B]`. One program takes one sample of one tensor."""
    program = tl.program_id(0).to(tl.int64)
    entry, first = entry_at(table, program // B, 3)
    pieces = tl.cdiv(tl.load(entry + 2), PIECE).to(tl.int32)
    tl.store(out + program, strided_total(squares + first * B + program % B, pieces, B))


@triton.jit(do_not_specialize=["tensors", "B"])
def weighted_sums(table, tensors, like, factors, B, SAMPLES: tl.constexpr, TILE: tl.constexpr):
    """Σ cᵢgᵢ `[size]`, for entries that go on `(address of the sum, whether to add to it)`.

    One program takes TILE values of every sample of one tensor.
    """
    entry, piece = find_entry(table, tensors, 5, tl.program_id(0))
    grads, stride = pointer(entry, like) + piece * TILE, tl.load(entry + 1)
    places = tl.arange(0, TILE)
    inside = places < tl.load(entry + 2) - piece * TILE
    terms = tl.zeros((SAMPLES, TILE), tl.float32)
    for first in range(0, B, SAMPLES):
        samples = (first + tl.arange(0, SAMPLES))[:, None]
        factor = tl.load(factors + samples, samples < B, other=0.0)
        pointers = grads + samples * stride + places[None, :]
        values = tl.load(pointers, (samples < B) & inside[None, :], other=0.0).to(tl.float32)
        terms += tl.where(factor != 0, factor * values, 0.0)
    out = pointer(entry + 3, factors) + piece * TILE + places
    before = tl.load(out, inside & (tl.load(entry + 4) != 0), other=0.0)
    tl.store(out, before + tl.sum(terms, 0), inside)
