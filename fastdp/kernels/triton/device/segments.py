# ruff: noqa: ANN001, ANN201, ANN202
# mypy: ignore-errors
"""Norms and products over segments of rows. `reference/segments.py` defines the segments.

The host does not know their lengths, so each segment gets `workers` programs, which share its tiles
among them and return at once if it has too few.
"""

import triton
import triton.language as tl

from fastdp.kernels import numerics
from fastdp.kernels.triton.device.norms import GRAM_RUN, marked, row_squares, strided_total
from fastdp.kernels.triton.device.tiles import banded, load_tile, load_transposed, multiply_add

STREAM_SLACK = tl.constexpr(numerics.STREAM_SLACK)


@triton.jit
def extent(bounds, segment, T):
    """Where a segment starts in `order`, and how many rows it has."""
    start = tl.load(bounds + segment)
    return start, (tl.load(bounds + segment + 1) - start).to(tl.int32) * T


@triton.jit
def _locate(order, start, count, places, T):
    """The index and the row of some places in a segment. Past its end the row is T."""
    inside = places < count
    return tl.load(order + start + places // T, inside, other=0), tl.where(inside, places % T, T)


@triton.jit
def _gram_tile(
    operand, left, right, T, width, PRECISION: tl.constexpr, TILE: tl.constexpr, DEPTH: tl.constexpr
):
    gram = tl.zeros((TILE, TILE), tl.float32)
    for first in range(0, width, GRAM_RUN):
        run = tl.zeros((TILE, TILE), tl.float32)
        for k in range(first, tl.minimum(first + GRAM_RUN, width), DEPTH):
            columns = tl.multiple_of(k, DEPTH) + tl.arange(0, DEPTH)
            x = load_tile(operand, None, left[0][:, None], 0, left[1], columns, T, width, 0, 0)
            y = load_tile(operand, None, right[0][:, None], 0, right[1], columns, T, width, 0, 0)
            run = multiply_add(x, tl.trans(y), run, PRECISION)
        gram += run
    return gram


@triton.jit(do_not_specialize=["T", "ghost_rows", "workers"])
def ghost_tiles(
    a, g, order, bounds, squares, diagonals, T, d, p, ghost_rows, workers, a_floor, g_floor,
    PRECISION: tl.constexpr, TILE: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    """The terms `[S, workers]` of Σₜ‖Aₜ‖²‖Gₜ‖², and of ⟨AAᵀ, GGᵀ⟩ for the short segments.

    One program takes every `workers`-th tile of one triangle of a segment's Grams.
    """
    program = tl.program_id(0)
    start, count = extent(bounds, program // workers, T)
    n, diagonal, square = tl.cdiv(count, TILE), 0.0, 0.0
    for i in range(program % workers, n, workers):
        index, rows = _locate(order, start, count, i * TILE + tl.arange(0, TILE), T)
        terms = row_squares(a, index[:, None], rows, T, d, TILE, DEPTH) + a_floor
        terms *= row_squares(g, index[:, None], rows, T, p, TILE, DEPTH) + g_floor
        diagonal += tl.sum(tl.where(rows < T, terms, 0.0))
    n = tl.where(count <= ghost_rows, n, 0)
    for pair in range(program % workers, n * (n + 1) // 2, workers):
        # Diagonals that wrap around meet each unordered pair of tiles once.
        i, j = pair % n, (pair % n + pair // n) % n
        left = _locate(order, start, count, i * TILE + tl.arange(0, TILE), T)
        right = _locate(order, start, count, j * TILE + tl.arange(0, TILE), T)
        a_gram = _gram_tile(a, left, right, T, d, PRECISION, TILE, DEPTH)
        g_gram = _gram_tile(g, left, right, T, p, PRECISION, TILE, DEPTH)
        square += tl.sum(tl.sum(a_gram * g_gram, 1)) * tl.where(i == j, 1.0, 2.0)
    tl.store(diagonals + program, diagonal)
    tl.store(squares + program, square)


@triton.jit
def product_tile(
    a, g, order, factors, start, count, outputs, inputs, T, d, p,
    PRECISION: tl.constexpr, TILE_P: tl.constexpr, TILE_D: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    total = tl.zeros((TILE_P, TILE_D), tl.float32)
    # Where a loop might not run, ptxas serialises every wgmma of the kernel.
    for step in range(tl.maximum(tl.cdiv(count, DEPTH), 1)):
        index, rows = _locate(order, start, count, step * DEPTH + tl.arange(0, DEPTH), T)
        x = load_transposed(g, index[None, :], 0, rows, outputs, T, p)
        y = load_tile(a, None, index[:, None], 0, rows, inputs, T, d, 0, 0)
        if factors is not None:
            # c ⊙ G stays in fp32: 16 bits would break the bound.
            factor = tl.load(factors + index, rows < T, other=0.0)
            x = tl.where(factor[None, :] != 0, factor[None, :] * x.to(tl.float32), 0.0)
            y = tl.where(factor[:, None] != 0, y.to(tl.float32), 0.0)
        total = multiply_add(x, y, total, PRECISION)
    return total


@triton.jit(do_not_specialize=["T", "ghost_rows", "workers"])
def stream_tiles(
    a, g, order, bounds, squares, T, d, p, ghost_rows, workers,
    PRECISION: tl.constexpr, TILE_P: tl.constexpr, TILE_D: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    """The terms `[S, workers]` of ‖GₛᵀAₛ‖² for the long segments. The others' stay as they are.

    One program takes every `workers`-th tile of one segment's gradient.
    """
    program = tl.program_id(0)
    start, count = extent(bounds, program // workers, T)
    if count > ghost_rows:
        square = 0.0
        for tile in range(program % workers, tl.cdiv(d, TILE_D) * tl.cdiv(p, TILE_P), workers):
            top, left = banded(tile, d, p, TILE_P, TILE_D)
            outputs, inputs = top + tl.arange(0, TILE_P), left + tl.arange(0, TILE_D)
            total = product_tile(
                a, g, order, None, start, count, outputs, inputs, T, d, p,
                PRECISION, TILE_P, TILE_D, DEPTH,
            )  # fmt: skip
            square += tl.sum(tl.sum(total * total, 1))
        tl.store(squares + program, square)


@triton.jit(do_not_specialize=["T", "ghost_rows", "workers"])
def add_and_mark(squares, diagonals, bounds, out, T, ghost_rows, workers):
    """The marked squared norms `[S]`, from their terms. One program takes one segment."""
    segment = tl.program_id(0).to(tl.int64)
    _, count = extent(bounds, segment, T)
    square = strided_total(squares + segment * workers, workers, 1)
    diagonal = strided_total(diagonals + segment * workers, workers, 1)
    slack = tl.where(count <= ghost_rows, 1.0, STREAM_SLACK)
    tl.store(out + segment, marked(square, diagonal / slack))


@triton.jit(do_not_specialize=["T"])
def product_tiles(
    a, g, order, bounds, factors, out, T, d, p,
    PRECISION: tl.constexpr, TILE_P: tl.constexpr, TILE_D: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    """(c ⊙ Gₛ)ᵀAₛ into `out [S,p,d]`. One program computes one tile. `factors` may be None."""
    tiles = tl.cdiv(d, TILE_D) * tl.cdiv(p, TILE_P)
    segment = (tl.program_id(0) // tiles).to(tl.int64)
    top, left = banded(tl.program_id(0) % tiles, d, p, TILE_P, TILE_D)
    outputs, inputs = top + tl.arange(0, TILE_P), left + tl.arange(0, TILE_D)
    start, count = extent(bounds, segment, T)
    total = product_tile(
        a, g, order, factors, start, count, outputs, inputs, T, d, p,
        PRECISION, TILE_P, TILE_D, DEPTH,
    )  # fmt: skip
    places = (segment * p + outputs)[:, None] * d + inputs[None, :]
    tl.store(out + places, total, (outputs < p)[:, None] & (inputs < d)[None, :])
