# ruff: noqa: ANN001, ANN201
# mypy: ignore-errors
"""Norms and clipped sums of per-sample gradients that are held in full."""

import triton
import triton.language as tl

from fastdp.kernels.triton.device.tiles import load_tile


@triton.jit(do_not_specialize=["pieces"])
def piece_squares(grads, squares, size, pieces, PIECE: tl.constexpr):
    """The terms of ‖gᵢ‖², `[B, pieces]`. One program takes PIECE values of one sample."""
    program = tl.program_id(0).to(tl.int64)
    places = program % pieces * PIECE + tl.arange(0, PIECE)
    pointers = grads[0] + program // pieces * grads[3] + places * grads[4]
    values = tl.load(pointers, places < size, other=0.0).to(tl.float32)
    tl.store(squares + program, tl.sum(values * values))


@triton.jit(do_not_specialize=["B"])
def weighted_sum(
    grads, factors, out, B, size, ADD: tl.constexpr, SAMPLES: tl.constexpr, TILE: tl.constexpr
):
    """Σ cᵢgᵢ, from `[B,size]` into a flat `out`. One program takes TILE values of every sample."""
    places = tl.program_id(0).to(tl.int64) * TILE + tl.arange(0, TILE)
    terms = tl.zeros((SAMPLES, TILE), tl.float32)
    for first in range(0, B, SAMPLES):
        samples = first + tl.arange(0, SAMPLES)
        factor = tl.load(factors + samples, samples < B, other=0.0)[:, None]
        values = load_tile(grads, None, 0, 0, samples, places, B, size, 0, 0).to(tl.float32)
        terms += tl.where(factor != 0, factor * values, 0.0)
    total = tl.sum(terms, 0)
    if ADD:
        total += tl.load(out + places, places < size)
    tl.store(out + places, total, places < size)
