# ruff: noqa: ANN001, ANN201, ANN202
# mypy: ignore-errors
"""16-bit convolutions: copies into aligned rows, and gradients from channels-last images."""

import triton
import triton.language as tl

from fastdp.kernels.triton.device.aligned import load_rows
from fastdp.kernels.triton.device.tiles import (
    INTERPRETED,
    banded,
    in_multiples,
    load_tile,
    multiply_add,
    tile_pointers,
)


@triton.jit
def _copy_tile(
    piece, source, window, out, T, width,
    AXES: tl.constexpr, ALONG_ROWS: tl.constexpr, MULTIPLE: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    source, T = in_multiples(source, MULTIPLE, True), T // MULTIPLE * MULTIPLE
    padded = tl.cdiv(width, 8) * 8
    across, down = tl.cdiv(padded, TILE), tl.cdiv(T, TILE)
    sample, tile = (piece // (across * down)).to(tl.int64), piece % (across * down)
    rows = tile // across * TILE + tl.arange(0, TILE)
    columns = tile % across * TILE + tl.arange(0, TILE)
    if ALONG_ROWS:
        # Neighbouring threads take the last axis, which must be the one that is close in memory.
        pointers, inside = tile_pointers(
            source, window, sample, 0, rows[None, :], columns[:, None], T, width, AXES, False
        )
        values = tl.load(pointers, inside, other=0.0).T
    else:
        values = load_tile(source, window, sample, 0, rows, columns, T, width, AXES, False)
    places = (sample * T + rows[:, None]) * padded + columns[None, :]
    tl.store(out + places, values, (rows < T)[:, None] & (columns < padded)[None, :])


@triton.jit(do_not_specialize=["a_pieces"])
def copy_rows(
    a, window, a_out, a_rows, d, a_pieces, g, g_out, T, p,
    AXES: tl.constexpr, A_ALONG_ROWS: tl.constexpr, G_ALONG_ROWS: tl.constexpr,
    A_MULTIPLE: tl.constexpr, G_MULTIPLE: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    """Copies two operands of `tiles.py` into `[B, rows, width]`, with zeros up to a multiple of 8.

    One program takes one tile, and the first `a_pieces` take A's. An output may be None. An
    operand's MULTIPLE divides its rows and, unless it is 1, all strides but a row stride of 1.
    """
    piece = tl.program_id(0)
    if piece < a_pieces:
        if a_out is not None:
            _copy_tile(piece, a, window, a_out, a_rows, d, AXES, A_ALONG_ROWS, A_MULTIPLE, TILE)
    elif g_out is not None:
        _copy_tile(piece - a_pieces, g, None, g_out, T, p, 0, G_ALONG_ROWS, G_MULTIPLE, TILE)


@triton.jit
def _reciprocal(divisor):
    return tl.cdiv(tl.full((), 1 << 31, tl.int64), divisor).to(tl.uint32)


@triton.jit
def _quotient(numbers, reciprocal):
    """Divides by one multiplication. It is exact while number times divisor is below 2³¹."""
    if INTERPRETED:
        quotients = numbers.to(tl.int64) * reciprocal.to(tl.int64) >> 31
    else:
        quotients = tl.umulhi((2 * numbers).to(tl.uint32), reciprocal)
    return quotients.to(tl.int32)


@triton.jit
def _load_patches(
    image, sizes, outputs, reciprocals, rows, columns, T,
    CHANNELS: tl.constexpr, GEOMETRY: tl.constexpr,
):  # fmt: skip
    """`[rows, columns]` of the patch matrix, whose columns count channels within taps."""
    tap, pitch = columns // CHANNELS, CHANNELS
    row_offsets, column_offsets = tl.zeros(rows.shape, tl.int32), columns % CHANNELS
    inside = (rows < T)[:, None]
    for axis in tl.static_range(len(sizes)):
        if axis + 1 < len(sizes):
            outer = _quotient(rows, reciprocals[axis])
            place, rows = rows - outer * outputs[axis], outer
        else:
            place = rows
        corner = place * GEOMETRY[4 * axis + 1] - GEOMETRY[4 * axis + 2]
        shift = tap % GEOMETRY[4 * axis] * GEOMETRY[4 * axis + 3]
        # As an unsigned number, a place in the padding on either side is too large.
        inside &= (corner[:, None] + shift[None, :]).to(tl.uint32) < sizes[axis]
        row_offsets += corner * pitch
        column_offsets += shift * pitch
        tap, pitch = tap // GEOMETRY[4 * axis], pitch * sizes[axis]
    pointers = image + (row_offsets[:, None] + column_offsets[None, :])
    return tl.load(pointers, inside & (tap == 0)[None, :], other=0.0)


@triton.jit
def _to_bf16(values):
    if INTERPRETED:
        # The interpreter's own conversion truncates.
        bits = values.to(tl.uint32, bitcast=True)
        rounded = ((bits + 0x7FFF + (bits >> 16 & 1)) >> 16 << 16).to(tl.float32, bitcast=True)
        values = tl.where(values == values, rounded, values)
    return values.to(tl.bfloat16)


@triton.jit(do_not_specialize=["x_stride", "g_stride", "g_pitch", "T", "p"])
def kept_tiles(
    x, x_stride, sizes, g, g_stride, g_pitch, outputs, kept, T, p,
    CHANNELS: tl.constexpr, WIDTH: tl.constexpr, GEOMETRY: tl.constexpr,
    TILE_P: tl.constexpr, TILE_D: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    """gᵢ in bf16, `[B, p, WIDTH]` with WIDTH = taps·CHANNELS. One program takes one tile.

    `x` is `[B, *size, CHANNELS]` and `g` is `[B,T,p]`; their strides come in units of 8. `sizes`
    and `outputs` have the last axis first, as has GEOMETRY, which holds the kernel size, stride,
    padding and dilation of each axis.
    """
    tiles = tl.cdiv(p, TILE_P) * tl.cdiv(WIDTH, TILE_D)
    sample = tl.program_id(0) // tiles
    top, left = banded(tl.program_id(0) % tiles, WIDTH, p, TILE_P, TILE_D)
    image = x + sample.to(tl.int64) * x_stride * 8
    grads = g, g_stride.to(tl.int64) * 8, g_pitch * 8, T, tl.cdiv(p, 8) * 8
    reciprocals = [_reciprocal(size) for size in outputs]
    columns = left + tl.arange(0, TILE_D)
    total = tl.zeros((TILE_P, TILE_D), tl.float32)
    # Where a loop might not run, ptxas serialises every wgmma of the kernel.
    for step in range(tl.maximum(tl.cdiv(T, DEPTH), 1)):
        t = tl.cast(step * DEPTH, tl.int32)
        rows = t + tl.arange(0, DEPTH)
        patches = _load_patches(
            image, sizes, outputs, reciprocals, rows, columns, T, CHANNELS, GEOMETRY
        )
        transposed = load_rows(grads, sample, t, top, DEPTH, TILE_P, False, True)
        total = multiply_add(transposed, patches, total, "ieee")
    channels = tl.arange(0, TILE_P)[:, None]
    start = kept + (sample.to(tl.int64) * p + top) * WIDTH
    inside = (channels < p - top) & (columns < WIDTH)[None, :]
    tl.store(start + (channels * WIDTH + columns[None, :]), _to_bf16(total), inside)
