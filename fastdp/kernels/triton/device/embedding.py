# ruff: noqa: ANN001, ANN201, ANN202
# mypy: ignore-errors
"""Embeddings. Tokens arrive sorted, with the flat place `i·T + t` that each came from.

One program of `run_*` starts at each sorted token, and works only if that is the first of its run
of equals. `g` is `(pointer, sample stride, row stride, column stride)`.
"""

import triton
import triton.language as tl

from fastdp.kernels import numerics

BASE_MARGIN = tl.constexpr(numerics.BASE_ROUNDINGS * 2.0**-24)


@triton.jit
def _rows(g, places, live, T, columns, d):
    starts = g[0] + places // T * g[1] + places % T * g[2]
    pointers = starts[:, None] + columns.to(tl.int64)[None, :] * g[3]
    return tl.load(pointers, live[:, None] & (columns < d)[None, :], other=0.0).to(tl.float32)


@triton.jit
def _places(places, first, end, ROWS: tl.constexpr):
    sorted_places = first + tl.arange(0, ROWS)
    live = sorted_places < end
    return tl.load(places + sorted_places, live, other=0), live


@triton.jit
def _run_total(g, places, base, first, end, T, column, d, ROWS: tl.constexpr, TILE: tl.constexpr):
    """TILE columns of the sum of a run's rows."""
    terms = tl.zeros((ROWS, TILE), tl.float32)
    for i in range(first, end, ROWS):
        own, live = _places(places, i, end, ROWS)
        terms += _rows(g, base + own, live, T, column + tl.arange(0, TILE), d)
    return tl.sum(terms, 0)


@triton.jit(do_not_specialize=["T", "padding_idx"])
def run_rows(
    tokens, places, ends, g, rows, T, d, padding_idx, ROWS: tl.constexpr, TILE: tl.constexpr
):
    """Σ rows of one token in one sample, at its first place in `rows [B,T,d]`; zeros elsewhere.

    Each sample is sorted alone, so its places and ends count from its own first row.
    """
    first = tl.program_id(0).to(tl.int64)
    token, base = tl.load(tokens + first), first // T * T
    before = tl.load(tokens + first - 1, first > base, other=0)
    starts_run = ((first == base) | (token != before)) & (token != padding_idx)
    end = tl.where(starts_run, base + tl.load(ends + first), first)
    row = rows + (base + tl.load(places + first)) * d
    for k in range(0, d, TILE):
        total = _run_total(g, places, base, first, end, T, k, d, ROWS, TILE)
        tl.store(row + k + tl.arange(0, TILE), total, k + tl.arange(0, TILE) < d)


@triton.jit(do_not_specialize=["T", "padding_idx"])
def run_squares(
    tokens, places, ends, g, squares, T, d, padding_idx, ROWS: tl.constexpr, TILE: tl.constexpr
):
    """The squared norms of `run_rows` with their margins, into `squares [B,T]`."""
    first = tl.program_id(0).to(tl.int64)
    token, base = tl.load(tokens + first), first // T * T
    before = tl.load(tokens + first - 1, first > base, other=0)
    square, s = 0.0, 0.0
    if ((first == base) | (token != before)) & (token != padding_idx):
        end = base + tl.load(ends + first)
        for k in range(0, d, TILE):
            merged = _run_total(g, places, base, first, end, T, k, d, ROWS, TILE)
            square += tl.sum(merged * merged)
        for i in range(first, end, ROWS):
            own, live = _places(places, i, end, ROWS)
            terms = tl.zeros((ROWS, TILE), tl.float32)
            for k in range(0, d, TILE):
                rows = _rows(g, base + own, live, T, k + tl.arange(0, TILE), d)
                terms += rows * rows
            s += tl.sum(tl.sqrt_rn(tl.sum(terms, 1)))
    tl.store(squares + first, square + BASE_MARGIN * (s * s))


@triton.jit(do_not_specialize=["T", "padding_idx", "vocabulary"])
def run_sums(
    tokens, places, ends, g, factors, out, T, d, padding_idx, vocabulary,
    ROWS: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    """out[token] += Σ cᵢGᵢ[t] over the batch's rows with that token, TILE columns a program."""
    program = tl.program_id(0).to(tl.int64)
    first, columns = program // tl.cdiv(d, TILE), program % tl.cdiv(d, TILE) * TILE
    columns += tl.arange(0, TILE)
    token = tl.load(tokens + first)
    before = tl.load(tokens + first - 1, first > 0, other=-1)
    if (token != before) & (token != padding_idx) & (token >= 0) & (token < vocabulary):
        terms, end = tl.zeros((ROWS, TILE), tl.float32), tl.load(ends + first)
        for i in range(first, end, ROWS):
            own, live = _places(places, i, end, ROWS)
            factor = tl.load(factors + own // T, live, other=0.0)[:, None]
            terms += tl.where(factor != 0, factor * _rows(g, own, live, T, columns, d), 0.0)
        pointers = out[0] + token * out[1] + columns * out[2]
        tl.store(pointers, tl.load(pointers, columns < d) + tl.sum(terms, 0), columns < d)


@triton.jit(do_not_specialize=["T", "vocabulary"])
def run_into_kept(
    tokens, places, ends, g, out, T, d, vocabulary, ROWS: tl.constexpr, TILE: tl.constexpr
):
    """out[i, token] += Σ rows of one token in one sample. They are sorted as for `run_rows`."""
    first = tl.program_id(0).to(tl.int64)
    token, base = tl.load(tokens + first), first // T * T
    before = tl.load(tokens + first - 1, first > base, other=-1)
    if (token != before) & (token >= 0) & (token < vocabulary):
        end, row = base + tl.load(ends + first), out[0] + first // T * out[1] + token * out[2]
        for k in range(0, d, TILE):
            columns = (k + tl.arange(0, TILE)).to(tl.int64)
            total = _run_total(g, places, base, first, end, T, k, d, ROWS, TILE)
            total += tl.load(row + columns * out[3], columns < d).to(tl.float32)
            tl.store(row + columns * out[3], total, columns < d)
