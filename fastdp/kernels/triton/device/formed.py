# ruff: noqa: ANN001, ANN201, ANN202
# mypy: ignore-errors
"""Forms the gradients of the samples whose factor is not zero, for their norms or for their sum.

The host does not know which those are, and usually there is none. So a few `workers` share a
sample's tiles, and return at once for any other sample. Norm and sum take each tile from `_tile`.
`segments` is None, or `(order, bounds)` if the samples are segments.
"""

import triton
import triton.language as tl

from fastdp.kernels.triton.device.aligned import width_of
from fastdp.kernels.triton.device.products import sample_tile, weight_columns, write_tile
from fastdp.kernels.triton.device.segments import extent, product_tile
from fastdp.kernels.triton.device.table import aligned_count, aligned_pointer, entry_at, pointer
from fastdp.kernels.triton.device.tiles import banded, load_tile

FIELDS = tl.constexpr(13)
# This many factors are looked through at once.
SCAN = tl.constexpr(128)


@triton.jit
def _factors_of(factors, segments, samples, B):
    inside = samples < B
    if segments is not None:
        start = tl.load(segments[1] + samples, inside, other=0)
        inside &= start < tl.load(segments[1] + samples + 1, inside, other=0)
        samples = tl.load(segments[0] + start, inside, other=0)
    return tl.load(factors + samples, inside, other=0.0)


@triton.jit
def _tile(
    a, window, g, segments, mask, sample, tile, T, d, p, N: tl.constexpr,
    AXES: tl.constexpr, CHANNELS_LAST: tl.constexpr, PRECISION: tl.constexpr,
    TILE_P: tl.constexpr, TILE_D: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    """A tile of mask ⊙ gᵢ, with its group, outputs and inputs. Rows are read in multiples of N."""
    tiles = tl.cdiv(d, TILE_D) * tl.cdiv(p, TILE_P)
    top, left = banded(tile % tiles, d, p, TILE_P, TILE_D)
    outputs, inputs = top + tl.arange(0, TILE_P), left + tl.arange(0, TILE_D)
    group, sample = tl.cast(tile // tiles, tl.int64), tl.cast(sample, tl.int64)
    if segments is None:
        total = sample_tile(
            a, window, g, sample, group, outputs, inputs, T, tl.cdiv(d, N) * N, tl.cdiv(p, N) * N,
            AXES, CHANNELS_LAST, PRECISION, TILE_P, TILE_D, DEPTH,
        )  # fmt: skip
    else:
        start, count = extent(segments[1], sample, T)
        total = product_tile(
            a, g, segments[0], None, start, count, outputs, inputs, T, d, p,
            PRECISION, TILE_P, TILE_D, DEPTH,
        )  # fmt: skip
    if mask is not None:
        total *= load_tile(mask, None, 0, 0, outputs, inputs, p, d, 0, 0).to(tl.float32)
    return total, group, outputs, inputs


@triton.jit
def _work(
    a, window, g, segments, mask, factors, squares, out, piece, workers, B, each, T, d, p, groups,
    N: tl.constexpr, AXES: tl.constexpr, CHANNELS_LAST: tl.constexpr, PRECISION: tl.constexpr,
    TILE_P: tl.constexpr, TILE_D: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    """Every `workers`-th tile: of one sample for `squares`, or of all samples for `out`."""
    tiles = groups * tl.cdiv(d, TILE_D) * tl.cdiv(p, TILE_P)
    if out is None:
        square = 0.0
        if _factors_of(factors, segments, piece // workers, B) != 0:
            for tile in range(piece % workers, tiles, workers):
                total, _, outputs, inputs = _tile(
                    a, window, g, segments, mask, piece // workers, tile, T, d, p, N,
                    AXES, CHANNELS_LAST, PRECISION, TILE_P, TILE_D, DEPTH,
                )  # fmt: skip
                inside = (outputs < p)[:, None] & (inputs < d)[None, :]
                square += tl.sum(tl.sum(tl.where(inside, total * total, 0.0), 1))
        tl.store(squares + tl.program_id(0), square)
    else:
        for first in range(0, B, SCAN):
            found = _factors_of(factors, segments, first + tl.arange(0, SCAN), B) != 0
            for sample in range(first, first + tl.max(tl.where(found, tl.arange(0, SCAN) + 1, 0))):
                factor = _factors_of(factors, segments, sample, B)
                for tile in range(piece, tl.where(factor != 0, tiles, 0), workers):
                    total, group, outputs, inputs = _tile(
                        a, window, g, segments, mask, sample, tile, T, d, p, N,
                        AXES, CHANNELS_LAST, PRECISION, TILE_P, TILE_D, DEPTH,
                    )  # fmt: skip
                    inside = (outputs < p)[:, None] & (inputs < d)[None, :]
                    columns = weight_columns(inputs, window, AXES, CHANNELS_LAST)
                    matrix = group + sample // each
                    write_tile(out, matrix, outputs, columns, inside, factor * total, True)
                    # Other threads may read these values for the next sample.
                    tl.debug_barrier()


@triton.jit(do_not_specialize=["workers", "B", "each", "T"])
def one_layer(
    a, window, g, segments, mask, factors, squares, out, workers, B, each, T, d, p, groups,
    AXES: tl.constexpr, CHANNELS_LAST: tl.constexpr, PRECISION: tl.constexpr,
    TILE_P: tl.constexpr, TILE_D: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    """The terms `squares [B, workers]` of ‖gᵢ‖², or cᵢgᵢ added to matrix i // each of `out`."""
    _work(
        a, window, g, segments, mask, factors, squares, out, tl.program_id(0), workers, B, each,
        T, d, p, groups, 1, AXES, CHANNELS_LAST, PRECISION, TILE_P, TILE_D, DEPTH,
    )  # fmt: skip


@triton.jit
def _operand(fields, like):
    return aligned_pointer(fields, like), aligned_count(fields + 1), 0, aligned_count(fields + 2), 1


@triton.jit(do_not_specialize=["pieces", "workers", "B"])
def many_layers(
    table, like, factors, squares, pieces, workers, B,
    TILE_P: tl.constexpr, TILE_D: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    """`one_layer` for 16-bit linear layers, which have `pieces` programs each.

    An entry is A and G as in `aligned.py`, then `(T, address of the sum, its two strides,
    where its factors start)`.
    """
    entry, _ = entry_at(table, tl.program_id(0) // pieces, FIELDS)
    factors += tl.load(entry + 12)
    out = None
    if squares is None:
        out = pointer(entry + 9, factors), 0, tl.load(entry + 10), tl.load(entry + 11)
    _work(
        _operand(entry, like), None, _operand(entry + 4, like), None, None, factors, squares, out,
        tl.program_id(0) % pieces, workers, B, B, tl.load(entry + 8).to(tl.int32), width_of(entry),
        width_of(entry + 4), 1, 8, 0, False, "ieee", TILE_P, TILE_D, DEPTH,
    )  # fmt: skip
