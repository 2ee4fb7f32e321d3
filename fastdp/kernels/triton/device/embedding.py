# ruff: noqa: ANN001, ANN201, ANN202
# mypy: ignore-errors
"""Embeddings. Tokens arrive sorted, with the flat place `i·T + t` that each came from.

One program starts at each sorted token, and works only if that is the first of its run of equals.
`g` is `(pointer, sample stride, row stride, column stride)`.
"""

import triton
import triton.language as tl

from fastdp.kernels.triton.device.norms import BASE_MARGIN


@triton.jit
def _row(g, place, T, columns, d):
    pointers = g[0] + place // T * g[1] + place % T * g[2] + columns.to(tl.int64) * g[3]
    return tl.load(pointers, columns < d, other=0.0).to(tl.float32)


@triton.jit(do_not_specialize=["T", "padding_idx"])
def run_squares(tokens, places, ends, g, squares, T, d, padding_idx, TILE: tl.constexpr):
    """‖Σ rows of one token in one sample‖² with its margin, into zeroed `squares [B,T]`."""
    first = tl.program_id(0).to(tl.int64)
    token, base = tl.load(tokens + first), first // T * T
    before = tl.load(tokens + first - 1, first > base, other=-1)
    if (token != before) & (token != padding_idx):
        end = base + tl.load(ends + first)
        square, s = tl.zeros((TILE,), tl.float32), 0.0
        for k in range(0, d, TILE):
            merged = tl.zeros((TILE,), tl.float32)
            for i in range(first, end):
                merged += _row(g, base + tl.load(places + i), T, k + tl.arange(0, TILE), d)
            square += merged * merged
        for i in range(first, end):
            own = tl.zeros((TILE,), tl.float32)
            for k in range(0, d, TILE):
                row = _row(g, base + tl.load(places + i), T, k + tl.arange(0, TILE), d)
                own += row * row
            s += tl.sqrt_rn(tl.sum(own))
        tl.store(squares + first, tl.sum(square) + BASE_MARGIN * (s * s))


@triton.jit(do_not_specialize=["T", "padding_idx", "vocabulary"])
def run_sums(
    tokens, places, ends, g, factors, out, T, d, padding_idx, vocabulary, TILE: tl.constexpr
):
    """out[token] += Σ cᵢGᵢ[t] over the batch's rows with that token, TILE columns a program."""
    program = tl.program_id(0).to(tl.int64)
    first, columns = program // tl.cdiv(d, TILE), program % tl.cdiv(d, TILE) * TILE
    columns += tl.arange(0, TILE)
    token = tl.load(tokens + first)
    before = tl.load(tokens + first - 1, first > 0, other=-1)
    if (token != before) & (token != padding_idx) & (token >= 0) & (token < vocabulary):
        total = tl.zeros((TILE,), tl.float32)
        for i in range(first, tl.load(ends + first)):
            place = tl.load(places + i)
            factor = tl.load(factors + place // T)
            total += tl.where(factor != 0, factor * _row(g, place, T, columns, d), 0.0)
        pointers = out[0] + token * out[1] + columns * out[2]
        tl.store(pointers, tl.load(pointers, columns < d) + total, columns < d)
