# ruff: noqa: ANN001, ANN201, ANN202
# mypy: ignore-errors
"""Clip factors, and their order for `horner.py`. Each is one launch in place of a dozen."""

import torch
import triton
import triton.language as tl

from fastdp.kernels import numerics

FLOOR = tl.constexpr(numerics.total_floor(torch.float32))
TINY = tl.constexpr(torch.finfo(torch.float32).tiny)
LAST_KEY = tl.constexpr(2**63 - 1)


@triton.jit(do_not_specialize=["N", "B"])
def clip_factors(squares, factors, norms, N, B, max_norm, TILE: tl.constexpr):
    """min(1, C/‖gᵢ‖) and ‖gᵢ‖, each `[B]`, from `squares [N,B]`. One program takes TILE samples."""
    samples = tl.program_id(0) * TILE + tl.arange(0, TILE)
    terms = tl.zeros((TILE, TILE), tl.float32)
    for first in range(0, N, TILE):
        parts = (first + tl.arange(0, TILE)).to(tl.int64)[:, None]
        inside = (parts < N) & (samples < B)[None, :]
        terms += tl.load(squares + parts * B + samples[None, :], inside, other=0.0)
    total = tl.sum(terms, 0)
    factor = tl.div_rn(tl.cast(max_norm, tl.float32), tl.sqrt_rn(total + FLOOR))
    # NaN fails every comparison, so it ends as zero.
    factor = tl.where(factor > 1, 1.0, factor)
    tl.store(factors + samples, tl.where((total >= 0) & (factor >= TINY), factor, 0.0), samples < B)
    tl.store(norms + samples, tl.sqrt_rn(total), samples < B)


@triton.jit
def _keys(factors, samples, B):
    """Returns distinct integer sort keys for |c|: its bits, followed by the sample's index."""
    bits = tl.load(factors + samples, samples < B, other=0.0).to(tl.int32, bitcast=True)
    keys = (bits & 0x7FFFFFFF).to(tl.int64) << 32 | samples.to(tl.int64)
    return tl.where(samples < B, keys, LAST_KEY)


@triton.jit(do_not_specialize=["B"])
def horner_plan(factors, order, scales, ratios, live, B, TILE: tl.constexpr):
    """The `order`, `scales`, `ratios` and `live` of `horner.clipped_sums`.

    Each row of `factors [plans, B]` has a plan. One program takes TILE of its samples, and finds
    each one's place by counting those before it.
    """
    plan, tile = tl.program_id(0) // tl.cdiv(B, TILE), tl.program_id(0) % tl.cdiv(B, TILE)
    factors, start = factors + plan * B, plan * (B + 1)
    order, scales, ratios = order + start, scales + start, ratios + start
    samples = tile * TILE + tl.arange(0, TILE)
    own, inside = _keys(factors, samples, B)[:, None], samples < B
    places, successors = tl.zeros((TILE,), tl.int32), tl.full((TILE,), LAST_KEY, tl.int64)
    zeros = tl.zeros((TILE,), tl.int32)
    for first in range(0, B, TILE):
        others = _keys(factors, first + tl.arange(0, TILE), B)
        zeros += (others >> 32 == 0).to(tl.int32)
        places += tl.sum((others[None, :] < own).to(tl.int32), 1)
        later = tl.where(others[None, :] > own, others[None, :], LAST_KEY)
        successors = tl.minimum(successors, tl.min(later, 1))
    factor = tl.load(factors + samples, inside, other=0.0)
    following = tl.load(factors + successors.to(tl.int32), successors != LAST_KEY, other=1.0)
    tl.store(order + places, samples, inside)
    tl.store(scales + places, factor, inside)
    tl.store(ratios + places, tl.div_rn(factor, following), inside)
    if tile == 0:
        tl.store(scales + B, 1.0)
        tl.store(live + plan, B - tl.sum(zeros))
