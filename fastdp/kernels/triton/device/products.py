# ruff: noqa: ANN001, ANN201, ANN202
# mypy: ignore-errors
"""Tiles of gᵢ = GᵢᵀAᵢ: kept, squared, or clipped and summed."""

import triton
import triton.language as tl

from fastdp.kernels.triton.device.tiles import (
    banded,
    channel_and_tap,
    in_multiples,
    load_tile,
    load_transposed,
    multiply_add,
)


@triton.jit
def _locate(d, p, TILE_P: tl.constexpr, TILE_D: tl.constexpr):
    """Which `[p,d]` matrix this program works on, and its tile's outputs and inputs."""
    tiles = tl.cdiv(d, TILE_D) * tl.cdiv(p, TILE_P)
    top, left = banded(tl.program_id(0) % tiles, d, p, TILE_P, TILE_D)
    matrix = (tl.program_id(0) // tiles).to(tl.int64)
    return matrix, top + tl.arange(0, TILE_P), left + tl.arange(0, TILE_D)


@triton.jit
def weight_columns(inputs, window, AXES: tl.constexpr, CHANNELS_LAST: tl.constexpr):
    if AXES != 0 and CHANNELS_LAST:
        channel, tap = channel_and_tap(inputs, window, CHANNELS_LAST)
        inputs = channel * window[1] + tap
    return inputs


@triton.jit
def write_tile(out, matrix, outputs, columns, inside, total, ADD: tl.constexpr):
    """`out` is `(pointer, matrix stride, output stride, input stride)`."""
    pointers = out[0] + matrix * out[1] + outputs.to(tl.int64)[:, None] * out[2]
    pointers += columns.to(tl.int64)[None, :] * out[3]
    if ADD:
        total += tl.load(pointers, inside)
    tl.store(pointers, total, inside)


@triton.jit
def sample_tile(
    a, window, g, sample, group, outputs, inputs, T, d, p,
    AXES: tl.constexpr, CHANNELS_LAST: tl.constexpr, PRECISION: tl.constexpr,
    TILE_P: tl.constexpr, TILE_D: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    """One tile of one sample's gradient in one group."""
    total = tl.zeros((TILE_P, TILE_D), tl.float32)
    # Where a loop might not run, ptxas serialises every wgmma of the kernel.
    for step in range(tl.maximum(tl.cdiv(T, DEPTH), 1)):
        rows = step * DEPTH + tl.arange(0, DEPTH)
        x = load_transposed(g, sample, group, rows, outputs, T, p)
        y = load_tile(a, window, sample, group, rows, inputs, T, d, AXES, CHANNELS_LAST)
        total = multiply_add(x, y, total, PRECISION)
    return total


@triton.jit(do_not_specialize=["T"])
def sample_tiles(
    a, window, g, grads, mask, squares, T, d, p, groups,
    AXES: tl.constexpr, CHANNELS_LAST: tl.constexpr, PRECISION: tl.constexpr,
    TILE_P: tl.constexpr, TILE_D: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    """mask ⊙ gᵢ into `grads [B·groups,p,d]`, and its tiles' squared norms `[B, groups·tiles]`.

    One program computes one tile of one sample's group. `grads` and `mask` may be None.
    """
    matrix, outputs, inputs = _locate(d, p, TILE_P, TILE_D)
    total = sample_tile(
        a, window, g, matrix // groups, matrix % groups, outputs, inputs, T, d, p,
        AXES, CHANNELS_LAST, PRECISION, TILE_P, TILE_D, DEPTH,
    )  # fmt: skip
    if mask is not None:
        total *= load_tile(mask, None, 0, 0, outputs, inputs, p, d, 0, 0).to(tl.float32)
    if grads is not None:
        inside = (outputs < p)[:, None] & (inputs < d)[None, :]
        columns = weight_columns(inputs, window, AXES, CHANNELS_LAST)
        write_tile(grads, matrix, outputs, columns, inside, total, False)
    tl.store(squares + tl.program_id(0), tl.sum(tl.sum(total * total, 1)))


@triton.jit(do_not_specialize=["B", "T", "share"])
def clipped_tiles(
    a, window, g, factors, out, B, T, share, d, p, groups, ADD: tl.constexpr,
    AXES: tl.constexpr, CHANNELS_LAST: tl.constexpr, PRECISION: tl.constexpr,
    TILE_P: tl.constexpr, TILE_D: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    """Σ cᵢGᵢᵀAᵢ over each `share` samples, into `out [splits·groups,p,d]`.

    One program computes one tile of one split's group, and scales each sample's fp32 product.
    """
    matrix, outputs, inputs = _locate(d, p, TILE_P, TILE_D)
    sample, group = matrix // groups * share, matrix % groups
    steps = tl.cdiv(T, DEPTH)
    total = tl.zeros((TILE_P, TILE_D), tl.float32)
    product = tl.zeros((TILE_P, TILE_D), tl.float32)
    t = 0
    # One loop over samples and rows, so that loads run ahead across samples however short T is.
    for _ in range(tl.minimum(share, B - sample) * steps):
        rows = t + tl.arange(0, DEPTH)
        x = load_transposed(g, sample, group, rows, outputs, T, p)
        y = load_tile(a, window, sample, group, rows, inputs, T, d, AXES, CHANNELS_LAST)
        product = multiply_add(x, y, product, PRECISION)
        finished = t + DEPTH >= T
        if finished:
            factor = tl.load(factors + sample)
            total = tl.where(factor != 0, total + factor * product, total)
            product = tl.zeros((TILE_P, TILE_D), tl.float32)
        t = tl.where(finished, 0, t + DEPTH)
        sample += finished.to(tl.int64)
    inside = (outputs < p)[:, None] & (inputs < d)[None, :]
    columns = weight_columns(inputs, window, AXES, CHANNELS_LAST)
    write_tile(out, matrix, outputs, columns, inside, total, ADD)


@triton.jit(do_not_specialize=["B", "T", "share"])
def clipped_packed_tiles(
    a, window, g, factors, out, B, T, share, d, p, groups, ADD: tl.constexpr, ALIGNED: tl.constexpr,
    AXES: tl.constexpr, CHANNELS_LAST: tl.constexpr, PRECISION: tl.constexpr,
    TILE_P: tl.constexpr, TILE_D: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    """(c ⊙ G)ᵀA over each `share` samples, into `out [splits·groups,p,d]`, for short T.

    One program computes one tile of one split's group, and packs several samples' rows into each
    step. c ⊙ G stays in fp32: 16 bits would break the bound, and fp16 would underflow. ALIGNED
    operands are as in `aligned.py`.
    """
    matrix, outputs, inputs = _locate(d, p, TILE_P, TILE_D)
    N: tl.constexpr = 8 if ALIGNED else 1
    # Whatever lies past a width only reaches entries of the sum that are not written.
    a, g = in_multiples(a, N), in_multiples(g, N)
    a_width, g_width = tl.cdiv(d, N) * N, tl.cdiv(p, N) * N
    first, group = matrix // groups * share, matrix % groups
    count = tl.minimum(share, B - first).to(tl.int32) * T
    total = tl.zeros((TILE_P, TILE_D), tl.float32)
    for k in range(0, count, DEPTH):
        packed = k + tl.arange(0, DEPTH)
        samples = first + packed // T
        rows = tl.where(packed < count, packed % T, T)
        factor = tl.load(factors + samples, packed < count, other=0.0)
        x = load_transposed(g, samples[None, :], group, rows, outputs, T, g_width)
        y = load_tile(
            a, window, samples[:, None], group, rows, inputs, T, a_width, AXES, CHANNELS_LAST
        )
        x = tl.where(factor[None, :] != 0, factor[None, :] * x.to(tl.float32), 0.0)
        y = tl.where(factor[:, None] != 0, y.to(tl.float32), 0.0)
        total = multiply_add(x, y, total, PRECISION)
    inside = (outputs < p)[:, None] & (inputs < d)[None, :]
    columns = weight_columns(inputs, window, AXES, CHANNELS_LAST)
    write_tile(out, matrix, outputs, columns, inside, total, ADD)
