# ruff: noqa: ANN001, ANN201, ANN202
# mypy: ignore-errors
"""The ghost norms of many linear layers in one launch, with the gradients of their biases.

A layer's entry is A and G as in `aligned.py`, then `(T, its first column among the biases or -1,
its place in the result)`.
"""

import triton
import triton.language as tl

from fastdp.kernels import numerics
from fastdp.kernels.triton.device.aligned import load_rows, open_rows, width_of
from fastdp.kernels.triton.device.norms import marked, strided_total, tile_pair
from fastdp.kernels.triton.device.table import entry_at, find_entry
from fastdp.kernels.triton.device.tiles import multiply_add

FIELDS = tl.constexpr(11)
GRAM_RUN = tl.constexpr(numerics.GROUPED_GRAM_RUN)
FLOOR_PER_COLUMN = tl.constexpr(2.0**-126 / (numerics.BASE_ROUNDINGS * 2.0**-24))


@triton.jit
def _open(fields, like, B, T, TILE: tl.constexpr, DEPTH: tl.constexpr, TMA: tl.constexpr):
    """Opens an operand. Without TMA, columns past a multiple of 8 are left to `_last_columns`."""
    width = width_of(fields)
    return open_rows(fields, like, B, T, width if TMA else width // 8 * 8, TILE, DEPTH, TMA)


@triton.jit
def _add_to_bias(bias, x, column, width):
    """Stores the column sums of tile `x`. `bias` is their address and their count, or None."""
    if bias is not None:
        columns = column + tl.arange(0, x.shape[1])
        tl.store(
            bias[0] + columns, tl.sum(x.to(tl.float32), 0), columns < tl.minimum(bias[1], width)
        )


@triton.jit
def _steps(width, DEPTH: tl.constexpr):
    # Where a loop might not run, ptxas serialises every wgmma of the kernel.
    return tl.maximum(tl.cdiv(width, DEPTH), 1)


@triton.jit
def _ends_a_run(step, DEPTH: tl.constexpr):
    return tl.cast(step + 1, tl.int32) % (GRAM_RUN // DEPTH) == 0


@triton.jit
def _step(
    run, source, sample, i, j, step, width, bias,
    DEPTH: tl.constexpr, TMA: tl.constexpr, DIAGONAL: tl.constexpr,
):  # fmt: skip
    """`run` plus tile (i, j) of the Gram of DEPTH columns. On the diagonal, it loads once."""
    TILE: tl.constexpr = run.shape[0]
    column = tl.cast(step * DEPTH, tl.int32)
    x = load_rows(source, sample, i * TILE, column, TILE, DEPTH, TMA, False)
    if DIAGONAL:
        run = multiply_add(x, x.T, run, "ieee")
        _add_to_bias(bias, x, column, width)
    else:
        y = load_rows(source, sample, j * TILE, column, TILE, DEPTH, TMA, False)
        run = multiply_add(x, y.T, run, "ieee")
    return run


@triton.jit
def _last_columns(source, sample, i, j, width, bias, TILE: tl.constexpr, DIAGONAL: tl.constexpr):
    """Tile (i, j) of the Gram of the columns past the last multiple of 8."""
    rest = source[0], source[1], source[2], source[3], width
    x = load_rows(rest, sample, i * TILE, source[4], TILE, 16, False, False)
    y = load_rows(rest, sample, j * TILE, source[4], TILE, 16, False, False)
    if DIAGONAL:
        tl.debug_barrier()  # The loop has written zeros for these columns.
        _add_to_bias(bias, x, source[4], width)
    return multiply_add(x, y.T, tl.zeros((TILE, TILE), tl.float32), "ieee")


@triton.jit
def _diagonal(gram):
    places = tl.arange(0, gram.shape[0])
    return tl.sum(tl.where(places[:, None] == places[None, :], gram, 0.0), 1)


@triton.jit
def _with_run(sums, run, a_gram, DIAGONAL: tl.constexpr):
    """Adds a run of G's Gram to `sums`: each row's part of the inner product, and its ‖Gₜ‖²."""
    products, g_squares = sums
    if DIAGONAL:
        g_squares += _diagonal(run)
    return products + tl.sum(run * a_gram, 1), g_squares


@triton.jit
def _terms(
    entry, like, B, T, sample, i, j, bias,
    TILE: tl.constexpr, DEPTH: tl.constexpr, TMA: tl.constexpr, DIAGONAL: tl.constexpr,
):  # fmt: skip
    """What tile (i, j) and its mirror image add to ⟨AAᵀ, GGᵀ⟩, and to its diagonal."""
    d, p = width_of(entry), width_of(entry + 4)
    a, g = (
        _open(entry, like, B, T, TILE, DEPTH, TMA),
        _open(entry + 4, like, B, T, TILE, DEPTH, TMA),
    )
    # Tensor cores truncate, so each run of columns starts from zero. One loop takes all the runs,
    # and its loads go on across their ends.
    zeros = tl.zeros((TILE, TILE), tl.float32)
    a_gram, run = zeros, zeros
    for step in range(_steps(d, DEPTH)):
        run = _step(run, a, sample, i, j, step, d, None, DEPTH, TMA, DIAGONAL)
        if _ends_a_run(step, DEPTH):
            a_gram, run = a_gram + run, zeros
    a_gram += run
    if not TMA:  # noqa: SIM102
        if d % 8 != 0:
            a_gram += _last_columns(a, sample, i, j, d, None, TILE, DIAGONAL)
    # The inner product is linear in G's Gram, so each run is used at once: no third accumulator.
    sums, run = (tl.zeros((TILE,), tl.float32), tl.zeros((TILE,), tl.float32)), zeros
    for step in range(_steps(p, DEPTH)):
        run = _step(run, g, sample, i, j, step, p, bias, DEPTH, TMA, DIAGONAL)
        if _ends_a_run(step, DEPTH):
            sums, run = _with_run(sums, run, a_gram, DIAGONAL), zeros
    sums = _with_run(sums, run, a_gram, DIAGONAL)
    if not TMA:  # noqa: SIM102
        if p % 8 != 0:
            run = _last_columns(g, sample, i, j, p, bias, TILE, DIAGONAL)
            sums = _with_run(sums, run, a_gram, DIAGONAL)
    products, g_squares = sums
    if DIAGONAL:
        rows = (_diagonal(a_gram) + d * FLOOR_PER_COLUMN) * (g_squares + p * FLOOR_PER_COLUMN)
        square = tl.sum(products)
        diagonal = tl.sum(tl.where(i * TILE + tl.arange(0, TILE) < T, rows, 0.0))
    else:
        square, diagonal = 2 * tl.sum(products), 0.0
    return square, diagonal


@triton.jit(do_not_specialize=["layers", "B", "bias_width"])
def ghost_terms(
    table, layers, like, terms, biases, B, bias_width,
    TILE: tl.constexpr, DEPTH: tl.constexpr, TMA: tl.constexpr,
):  # fmt: skip
    """The terms of ⟨AAᵀ, GGᵀ⟩ and of its diagonal, `[programs, 2]`.

    One program takes one tile of the upper triangle of both Grams of one sample and layer. Unless
    `biases` is None, it gets the sums of each TILE rows of G, `[tiles of rows, B, bias_width]`.
    """
    program = tl.program_id(0)
    entry, piece = find_entry(table, layers, FIELDS, program)
    T = tl.load(entry + 8).to(tl.int32)
    sample, i, j = tile_pair(piece, tl.cdiv(T, TILE))
    sample = sample.to(tl.int32)
    if i == j:
        bias = None
        if biases is not None:
            column = tl.load(entry + 9)
            sums = biases + (i.to(tl.int64) * B + sample) * bias_width + column
            bias = sums, tl.where(column < 0, 0, width_of(entry + 4))
        square, diagonal = _terms(entry, like, B, T, sample, i, j, bias, TILE, DEPTH, TMA, True)
    else:
        square, diagonal = _terms(entry, like, B, T, sample, i, j, None, TILE, DEPTH, TMA, False)
    tl.store(terms + 2 * program.to(tl.int64), square)
    tl.store(terms + 2 * program.to(tl.int64) + 1, diagonal)


@triton.jit(do_not_specialize=["B"])
def add_terms(table, terms, out, B, TILE: tl.constexpr):
    """‖gᵢ‖² `[N,B]`, marked. One program takes one sample of one layer."""
    program = tl.program_id(0).to(tl.int64)
    entry, first = entry_at(table, program // B, FIELDS)
    sample = program % B
    T = tl.load(entry + 8).to(tl.int32)
    pairs = tl.cdiv(T, TILE) * (tl.cdiv(T, TILE) + 1) // 2
    own = terms + 2 * (first + sample * pairs)
    square, diagonal = strided_total(own, pairs, 2), strided_total(own + 1, pairs, 2)
    tl.store(out + tl.load(entry + 10) * B + sample, marked(square, diagonal))
