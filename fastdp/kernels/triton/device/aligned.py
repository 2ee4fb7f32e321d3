# ruff: noqa: ANN001, ANN201
# mypy: ignore-errors
"""Loads tiles of 16-bit operands `[B,T,width]` whose rows are aligned to 16 bytes.

A table describes each by four fields: `(address, sample stride, row stride, width)`. With TMA the
copy engine loads the tiles; without, `cp.async` does. Either way they are zero past the edges.
"""

import triton
import triton.language as tl

from fastdp.kernels.triton.device.table import aligned_count, aligned_pointer


@triton.jit
def width_of(fields):
    return tl.load(fields + 3).to(tl.int32)


@triton.jit
def open_rows(
    fields, like, B, T, width, ROWS: tl.constexpr, COLUMNS: tl.constexpr, TMA: tl.constexpr
):
    """Prepares an operand for `load_rows`. Without TMA, `width` must be a known multiple of 8."""
    start = aligned_pointer(fields, like)
    sample_stride, row_stride = aligned_count(fields + 1), aligned_count(fields + 2)
    if TMA:
        # With samples and rows on one axis, a ragged tile would read the next sample's rows.
        rows = tl.make_tensor_descriptor(
            start, [B, T, width], [sample_stride, row_stride, 1], [1, ROWS, COLUMNS]
        )
    else:
        rows = start, sample_stride, row_stride.to(tl.int32), T, width
    return rows


@triton.jit
def load_rows(
    source, sample, t, column,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, TMA: tl.constexpr, TRANSPOSED: tl.constexpr,
):  # fmt: skip
    """The tile `[ROWS, COLUMNS]` that starts at row `t` and `column`, or its transpose."""
    if TMA:
        tile = source.load([sample, t, column]).reshape(ROWS, COLUMNS)
        if TRANSPOSED:
            tile = tile.T
    else:
        start, sample_stride, row_stride, T, width = source
        start += sample.to(tl.int64) * sample_stride + tl.cast(t, tl.int64) * row_stride
        rows, columns = tl.arange(0, ROWS), column + tl.arange(0, COLUMNS)
        # Before sm_90, `tl.trans` of a left operand would lose cp.async.
        if TRANSPOSED:
            rows, columns = rows[None, :], columns[:, None]
        else:
            rows, columns = rows[:, None], columns[None, :]
        inside = (rows < T - t) & (columns < width)
        tile = tl.load(start + (rows * row_stride + columns), inside, other=0.0)
    return tile
