# ruff: noqa: ANN001, ANN201, ANN202
# mypy: ignore-errors
"""Squared norms from a sample's rows, marked where the rows cancel."""

import math

import torch
import triton
import triton.language as tl

from fastdp.kernels import numerics
from fastdp.kernels.triton.device.tiles import in_multiples, load_tile, multiply_add

GRAM_RUN = tl.constexpr(numerics.GRAM_RUN)
CANCELLATION = tl.constexpr(numerics.CANCELLATION)
NEGLIGIBLE = tl.constexpr(numerics.negligible(torch.float32))
INFINITY = tl.constexpr(math.inf)


@triton.jit
def tile_pair(piece, n):
    """Maps a 64-bit work index to a Gram of n×n tiles, and a tile (i, j) of one triangle of it."""
    pairs = n.to(tl.int64) * (n + 1) // 2
    pair = piece % pairs
    # Diagonals that wrap around meet each unordered pair of tiles once.
    i = (pair % n).to(tl.int32)
    return piece // pairs, i, (i + (pair // n).to(tl.int32)) % n


@triton.jit
def _gram_tile(
    operand, window, sample, group, left, right, T, width,
    AXES: tl.constexpr, CHANNELS_LAST: tl.constexpr, PRECISION: tl.constexpr,
    TILE: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    gram = tl.zeros((TILE, TILE), tl.float32)
    for first in range(0, width, GRAM_RUN):
        run = tl.zeros((TILE, TILE), tl.float32)
        for k in range(first, tl.minimum(first + GRAM_RUN, width), DEPTH):
            columns = tl.multiple_of(k, DEPTH) + tl.arange(0, DEPTH)
            x = load_tile(
                operand, window, sample, group, left, columns, T, width, AXES, CHANNELS_LAST
            )
            y = load_tile(
                operand, window, sample, group, right, columns, T, width, AXES, CHANNELS_LAST
            )
            run = multiply_add(x, tl.trans(y), run, PRECISION)
        gram += run
    return gram


@triton.jit(do_not_specialize=["T"])
def ghost_tiles(
    a, window, g, squares, diagonals, T, d, p, groups, a_floor, g_floor,
    AXES: tl.constexpr, CHANNELS_LAST: tl.constexpr, PRECISION: tl.constexpr,
    TILE: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    """The terms of ⟨AAᵀ, GGᵀ⟩, `squares [B, groups, n(n+1)/2]`, and of its diagonal, n each.

    One program takes one tile of the upper triangle of both Grams, which are n tiles wide.
    """
    program = tl.program_id(0).to(tl.int64)
    n = tl.cdiv(T, TILE)
    matrix, i, j = tile_pair(program, n)
    sample, group = matrix // groups, matrix % groups
    left, right = i * TILE + tl.arange(0, TILE), j * TILE + tl.arange(0, TILE)
    diagonal = left[:, None] == right[None, :]
    a_gram = _gram_tile(
        a, window, sample, group, left, right, T, d, AXES, CHANNELS_LAST, PRECISION, TILE, DEPTH
    )
    g_gram = _gram_tile(g, window, sample, group, left, right, T, p, 0, 0, PRECISION, TILE, DEPTH)
    tl.store(squares + program, tl.sum(tl.sum(a_gram * g_gram, 1)) * tl.where(i == j, 1.0, 2.0))
    if i == j:
        a_squares = tl.sum(tl.where(diagonal, a_gram, 0.0), 1) + a_floor
        g_squares = tl.sum(tl.where(diagonal, g_gram, 0.0), 1) + g_floor
        tl.store(diagonals + matrix * n + i, tl.sum(tl.where(left < T, a_squares * g_squares, 0.0)))


@triton.jit
def row_squares(
    operand, sample, rows, T, width,
    TILE: tl.constexpr, DEPTH: tl.constexpr, ALIGNED: tl.constexpr = False,
):  # fmt: skip
    """Returns the squared norms of TILE rows. ALIGNED rows are read up to a multiple of 8."""
    N: tl.constexpr = 8 if ALIGNED else 1
    operand, padded = in_multiples(operand, N), tl.cdiv(width, N) * N
    total = tl.zeros((TILE, DEPTH), tl.float32)
    for k in range(0, width, DEPTH):
        columns = k + tl.arange(0, DEPTH)
        x = load_tile(operand, None, sample, 0, rows, columns, T, padded, 0, 0)
        if ALIGNED:
            x = tl.where(columns[None, :] < width, x.to(tl.float32), 0.0)
        total += x.to(tl.float32) * x.to(tl.float32)
    return tl.sum(total, 1)


@triton.jit(do_not_specialize=["T"])
def diagonal_tiles(
    a, g, diagonals, T, d, p, a_floor, g_floor, TILE: tl.constexpr, DEPTH: tl.constexpr
):
    """The terms of Σₜ‖Aₜ‖²‖Gₜ‖², `[B, n]`. One program takes TILE rows of one sample."""
    program = tl.program_id(0).to(tl.int64)
    n = tl.cdiv(T, TILE)
    sample, rows = program // n, program % n * TILE + tl.arange(0, TILE)
    terms = row_squares(a, sample, rows, T, d, TILE, DEPTH) + a_floor
    terms *= row_squares(g, sample, rows, T, p, TILE, DEPTH) + g_floor
    tl.store(diagonals + program, tl.sum(tl.where(rows < T, terms, 0.0)))


@triton.jit
def strided_total(values, count, stride):
    total = tl.zeros((128,), tl.float32)
    for first in range(0, count, 128):
        places = first + tl.arange(0, 128)
        total += tl.load(values + places.to(tl.int64) * stride, places < count, other=0.0)
    return tl.sum(total)


@triton.jit
def marked(square, diagonal):
    """`numerics.marked`. NaN fails every comparison."""
    least = diagonal / CANCELLATION
    result = tl.where(least <= square, square, tl.where(least <= NEGLIGIBLE, least, -least))
    return tl.where((square < INFINITY) & (least < INFINITY), result, -INFINITY)


@triton.jit(do_not_specialize=["square_terms", "diagonal_terms"])
def add_and_mark(squares, diagonals, out, square_terms, diagonal_terms, slack):
    """The marked squared norms `[B]`, from their terms. One program takes one sample."""
    sample = tl.program_id(0).to(tl.int64)
    square = strided_total(squares + sample * square_terms, square_terms, 1)
    diagonal = strided_total(diagonals + sample * diagonal_terms, diagonal_terms, 1)
    tl.store(out + sample, marked(square, diagonal / slack))


@triton.jit
def single_rows(a, g, out, d, p, a_floor, g_floor, DEPTH: tl.constexpr, ALIGNED: tl.constexpr):
    """‖Aᵢ‖²‖Gᵢ‖² `[B]`, marked, where T is 1. One program takes one sample."""
    sample, row = tl.program_id(0).to(tl.int64), tl.arange(0, 1)
    a_square = row_squares(a, sample, row, 1, d, 1, DEPTH, ALIGNED)
    g_square = row_squares(g, sample, row, 1, p, 1, DEPTH, ALIGNED)
    diagonal = (a_square + a_floor) * (g_square + g_floor)
    tl.store(out + sample + row, marked(a_square * g_square, diagonal))
