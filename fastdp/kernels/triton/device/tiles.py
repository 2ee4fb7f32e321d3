# ruff: noqa: ANN001, ANN201
# mypy: ignore-errors
"""Loading and multiplying tiles, for linear layers and convolutions alike.

An operand is `(pointer, sample stride, group stride, row stride, column stride)`. With a `window`
its rows are the patches of an image: the column stride steps through channels, and the window is
`(channels, taps)` followed by `(input size, output size, kernel size, stride, padding, dilation,
memory stride)` for each axis, the last axis first. It is flat because Triton 3.6 loses the
constants of a nested tuple, and every argument that equals 1 is a constant.
"""

import triton
import triton.language as tl

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


@triton.jit
def to_tf32(x):
    """Rounds to the nearest TF32. Tensor cores would truncate, which shrinks every product."""
    bits = (x.to(tl.uint32, bitcast=True) + 0x1000) >> 13 << 13
    # The carry would turn the GPU's own NaN, 0x7FFFFFFF, into -0.
    return tl.where(x == x, bits.to(tl.float32, bitcast=True), x)


@triton.jit
def multiply_add(x, y, total, PRECISION: tl.constexpr):
    """total + x @ y. The TF32 roundings are spelt out, so the interpreter makes them too.

    "tf32x3" splits both operands into high and low parts; "tf32x2" is for a `y` that fits TF32.
    """
    if PRECISION == "tf32":
        total = tl.dot(to_tf32(x), to_tf32(y), total, input_precision="tf32")
    elif PRECISION == "tf32x2" or PRECISION == "tf32x3":
        x_high = to_tf32(x)
        y_high = to_tf32(y) if PRECISION == "tf32x3" else y
        # Summed apart from `total`, against which tensor cores would truncate the low products.
        step = tl.dot(to_tf32(x - x_high), y_high, input_precision="tf32")
        if PRECISION == "tf32x3":
            step = tl.dot(x_high, to_tf32(y - y_high), step, input_precision="tf32")
        total += tl.dot(x_high, y_high, step, input_precision="tf32")
    elif INTERPRETED:
        # The interpreter cannot multiply bf16, and widening is exact.
        total = tl.dot(x.to(tl.float32), y.to(tl.float32), total, input_precision="ieee")
    else:
        total = tl.dot(x, y, total, input_precision="ieee")
    return total


@triton.jit
def channel_and_tap(columns, window, CHANNELS_LAST: tl.constexpr):
    """Splits a patch's column index into channel and tap, in the order that they have in memory."""
    if CHANNELS_LAST:
        channel, tap = columns % window[0], columns // window[0]
    else:
        channel, tap = columns // window[1], columns % window[1]
    return channel, tap


@triton.jit
def banded(tile, d, p, TILE_P: tl.constexpr, TILE_D: tl.constexpr):
    """The first row and column of a tile of `[p,d]`, by the tile's number.

    Bands of eight tile rows, walked by column, let neighbouring programs share the L2 cache.
    """
    across, down = tl.cdiv(d, TILE_D), tl.cdiv(p, TILE_P)
    top, within = tile // (8 * across) * 8, tile % (8 * across)
    height = tl.minimum(down - top, 8)
    return (top + within % height) * TILE_P, within // height * TILE_D


@triton.jit
def in_multiples(operand, N: tl.constexpr, ALONG_ROWS: tl.constexpr = False):
    """Returns the same operand, in a form that shows the compiler that N divides its strides.

    The column stride is 1 and is left alone, or the row stride if ALONG_ROWS. Triton itself notes
    multiples of 16 only, and loads any other operand one value at a time.
    """
    start, sample, group, row, column = operand
    if ALONG_ROWS:
        column = column // N * N
    else:
        row = row // N * N
    return start, sample // N * N, group // N * N, row, column


@triton.jit
def tile_pointers(
    operand, window, sample, group, rows, columns, T, width,
    AXES: tl.constexpr, CHANNELS_LAST: tl.constexpr,
):  # fmt: skip
    """The addresses of a tile and which lie inside, for `rows` and `columns` that broadcast."""
    start = operand[0] + sample * operand[1] + group * operand[2]
    inside = (rows < T) & (columns < width)
    if AXES == 0:
        pointers = start + rows.to(tl.int64) * operand[3]
        pointers += columns.to(tl.int64) * operand[4]
    else:
        channel, tap = channel_and_tap(columns, window, CHANNELS_LAST)
        # A row part plus a column part: the tile itself needs no 64-bit multiplication.
        row_offsets = tl.zeros(rows.shape, tl.int64)
        column_offsets = channel.to(tl.int64) * operand[4]
        for i in tl.static_range(AXES):
            size, outputs, taps, stride, padding, dilation, step = window[2 + 7 * i : 9 + 7 * i]
            corner = rows % outputs * stride - padding
            shift = tap % taps * dilation
            place = corner + shift
            inside &= (place >= 0) & (place < size)
            row_offsets += corner.to(tl.int64) * step
            column_offsets += shift.to(tl.int64) * step
            rows, tap = rows // outputs, tap // taps
        pointers = start + row_offsets + column_offsets
    return pointers, inside


@triton.jit
def load_tile(
    operand, window, sample, group, rows, columns, T, width,
    AXES: tl.constexpr, CHANNELS_LAST: tl.constexpr,
):  # fmt: skip
    """`[rows, columns]` of one sample and group, zero past the edges. AXES is 0 for a matrix.

    `sample` and `group` are 64-bit. `sample` may also be a column, with one entry for each row.
    """
    pointers, inside = tile_pointers(
        operand, window, sample, group, rows[:, None], columns[None, :], T, width,
        AXES, CHANNELS_LAST,
    )  # fmt: skip
    return tl.load(pointers, inside, other=0.0)


@triton.jit
def load_transposed(operand, sample, group, rows, columns, T, width):
    """`[columns, rows]` of a matrix. Before sm_90, `tl.trans` of a left operand loses cp.async."""
    pointers = operand[0] + sample * operand[1] + group * operand[2]
    pointers += columns.to(tl.int64)[:, None] * operand[4]
    pointers += rows.to(tl.int64)[None, :] * operand[3]
    return tl.load(pointers, (columns < width)[:, None] & (rows < T)[None, :], other=0.0)
