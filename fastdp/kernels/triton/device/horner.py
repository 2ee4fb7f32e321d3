# ruff: noqa: ANN001, ANN201, ANN202
# mypy: ignore-errors
"""The clipped sums of many linear layers in one launch, by Horner's rule.

With the samples in ascending order of |c|,

    Σ cₖgₖ = ((g₀·c₀/c₁ + g₁)·c₁/c₂ + … + g_last)·c_last

so tensor cores add every sample into one accumulator, and no factor is rounded into a 16-bit
operand. No ratio but the last exceeds 1. Samples whose factor is zero come first and are not read.

A layer's entry is A and G as in `aligned.py`, then `(T, address of the sum, whether to add to it,
its plan)`. A's width is a multiple of 8, and is the row stride of the sum.
"""

import triton
import triton.language as tl

from fastdp.kernels import numerics
from fastdp.kernels.triton.device.aligned import load_rows, open_rows, width_of
from fastdp.kernels.triton.device.table import aligned_pointer, find_entry
from fastdp.kernels.triton.device.tiles import INTERPRETED, banded, multiply_add

SUM_RUN = tl.constexpr(numerics.TENSOR_CORE_SUM_RUN)


@triton.jit
def _unpipelined_load(pointer):
    """Loads 32 bits out of sight of Triton's pipeliner, which would spend half its buffers on it.

    The load is unmasked and runs ahead of the loop's end, so the caller must clamp the address.
    """
    if INTERPRETED:
        value = tl.load(pointer)
    else:
        value = tl.inline_asm_elementwise(
            "ld.global.nc.b32 $0, [$1];", "=r,l", [pointer], tl.int32, True, 1
        )
    return value


@triton.jit
def _halves(tile):
    return tile.reshape(tile.shape[0], 2, tile.shape[1] // 2).permute(0, 2, 1).split()


@triton.jit
def _write(entry, split, top, left, total, like, add):
    """Stores or adds a tile of the sum, by quarters and rereading its address, to avoid spills."""
    d, p = width_of(entry) // 8 * 8, width_of(entry + 4)
    start = aligned_pointer(entry + 9, like) + (split.to(tl.int64) * p + top) * d + left
    add |= tl.load(entry + 10) != 0
    first, second = _halves(total)
    quarters = _halves(first) + _halves(second)
    WIDTH: tl.constexpr = total.shape[1] // 4
    for i in tl.static_range(4):
        rows = tl.arange(0, total.shape[0])[:, None]
        columns = i * WIDTH + tl.arange(0, WIDTH)[None, :]
        pointers, inside = start + (rows * d + columns), (rows < p - top) & (columns < d - left)
        tl.store(pointers, tl.load(pointers, inside & add, other=0.0) + quarters[i], inside)
    # Other threads may read these values when the next accumulator is added.
    tl.debug_barrier()


@triton.jit(do_not_specialize=["layers", "B", "splits"])
def clipped_sums(
    table, layers, like, order, scales, ratios, live, B, splits,
    TILE_P: tl.constexpr, TILE_D: tl.constexpr, DEPTH: tl.constexpr, TMA: tl.constexpr,
):  # fmt: skip
    """Σ cᵢGᵢᵀAᵢ of each layer, `[splits,p,d]`. One program takes one tile of one split.

    A plan is one row of each of these. `order` sorts the samples, `scales` are their factors in
    that order and then 1, and `ratios[k]` is `scales[k] / scales[k+1]`: all are `[plans, B+1]`.
    `live [plans]` counts the factors that are not zero.
    """
    entry, piece = find_entry(table, layers, 12, tl.program_id(0))
    d, p = width_of(entry) // 8 * 8, width_of(entry + 4)
    T, piece = tl.load(entry + 8).to(tl.int32), piece.to(tl.int32)
    tiles = tl.cdiv(p, TILE_P) * tl.cdiv(d, TILE_D)
    split = piece // tiles
    top, left = banded(piece % tiles, d, p, TILE_P, TILE_D)
    a = open_rows(entry, like, B, T, d, DEPTH, TILE_D, TMA)
    # Whatever lies past G's width only reaches rows of the sum that are not written.
    g = open_rows(entry + 4, like, B, T, tl.cdiv(p, 8) * 8, DEPTH, TILE_P, TMA)

    plan = tl.load(entry + 11).to(tl.int32)
    count, end = tl.load(live + plan).to(tl.int32), plan * (B + 1) + B
    share = tl.cdiv(count, splits)
    k = tl.minimum(end - count + split * share, end)
    steps = tl.minimum(share, end - k) * tl.cdiv(T, DEPTH)
    t = 0
    for first in range(0, tl.maximum(steps, 1), SUM_RUN // DEPTH):
        total = tl.zeros((TILE_P, TILE_D), tl.float32)
        # One loop over samples and rows, so that loads run ahead across samples.
        for _ in range(tl.minimum(steps - first, SUM_RUN // DEPTH)):
            sample = _unpipelined_load(order + tl.minimum(k, end - 1))
            x = load_rows(g, sample, t, top, DEPTH, TILE_P, TMA, True)
            y = load_rows(a, sample, t, left, DEPTH, TILE_D, TMA, False)
            total = multiply_add(x, y, total, "ieee")
            finished = t + DEPTH >= T
            # Ahead of the product, or as a `tl.where`, this would make every step wait.
            if finished:
                total *= tl.load(ratios + k)
            t = tl.where(finished, 0, t + DEPTH)
            k += finished.to(tl.int32)
        _write(entry, split, top, left, total * tl.load(scales + k), scales, first > 0)
