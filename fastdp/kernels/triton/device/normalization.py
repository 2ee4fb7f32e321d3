# ruff: noqa: ANN001, ANN201, ANN202
# mypy: ignore-errors
"""Backward of the normalisation layers. Operands are described in `tiles.py`."""

import triton
import triton.language as tl

from fastdp.kernels.triton.device.tiles import load_tile


@triton.jit
def _load(operand, sample, group, rows, columns, height, width):
    return load_tile(operand, None, sample, group, rows, columns, height, width, 0, 0).to(
        tl.float32
    )


@triton.jit(do_not_specialize=["groups"])
def statistics(
    x, g, weight, out, groups, height, width, eps, CENTRED: tl.constexpr, TILE: tl.constexpr
):
    """Mean, 1/σ, mean(ĝ) and mean(ĝ·x̂) with ĝ = g·weight, `[B, groups, 4]`.

    One program takes the `[height, width]` values that are normalised together.
    """
    program = tl.program_id(0).to(tl.int64)
    sample, group = program // groups, program % groups
    count, one = 1.0 * height * width, tl.arange(0, 1)
    sums = tl.zeros((1, TILE), tl.float32)
    squares, slopes, shifts = sums, sums, sums
    if CENTRED:
        for row in range(height):
            for k in range(0, width, TILE):
                sums += _load(x, sample, group, row + one, k + tl.arange(0, TILE), height, width)
    mean = tl.sum(sums) / count
    for row in range(height):
        for k in range(0, width, TILE):
            columns = k + tl.arange(0, TILE)
            centred = _load(x, sample, group, row + one, columns, height, width) - mean
            centred = tl.where(columns[None, :] < width, centred, 0.0)
            g_hat = _load(g, sample, group, row + one, columns, height, width)
            g_hat *= _load(weight, sample, group, row + one, columns, height, width)
            squares += centred * centred
            slopes += g_hat * centred
            if CENTRED:
                shifts += g_hat
    inverse_std = 1 / tl.sqrt_rn(tl.sum(squares) / count + eps)
    tl.store(out + 4 * program, mean)
    tl.store(out + 4 * program + 1, inverse_std)
    tl.store(out + 4 * program + 2, tl.sum(shifts) / count)
    tl.store(out + 4 * program + 3, tl.sum(slopes) / count * inverse_std)


@triton.jit(do_not_specialize=["T", "groups"])
def gradients(
    x, g, weight, stats, dx, weight_grads, bias_grads, T, d, groups, channels,
    BY_ROW: tl.constexpr, ROWS: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    """dx `[B,T,d]`, Σₜ g·x̂ and Σₜ g `[B,d]`. One program takes TILE columns of one sample.

    Statistics belong to each row, or else to each group of `channels` columns.
    """
    program = tl.program_id(0).to(tl.int64)
    sample = program // tl.cdiv(d, TILE)
    columns = (program % tl.cdiv(d, TILE)).to(tl.int32) * TILE + tl.arange(0, TILE)
    scale = tl.load(weight + columns, columns < d, other=0.0).to(tl.float32)[None, :]
    weight_terms, bias_terms = (
        tl.zeros((ROWS, TILE), tl.float32),
        tl.zeros((ROWS, TILE), tl.float32),
    )
    for t in range(0, T, ROWS):
        rows = t + tl.arange(0, ROWS)
        inside = (rows < T)[:, None] & (columns < d)[None, :]
        if BY_ROW:
            group = tl.minimum(rows, T - 1)[:, None]
        else:
            group = (tl.minimum(columns, d - 1) // channels)[None, :]
        own = stats + 4 * (sample * groups + group)
        inverse_std = tl.load(own + 1)
        x_hat = (_load(x, sample, 0, rows, columns, T, d) - tl.load(own)) * inverse_std
        grad = _load(g, sample, 0, rows, columns, T, d)
        weight_terms += tl.where(inside, grad * x_hat, 0.0)
        bias_terms += grad
        grad = (grad * scale - tl.load(own + 2) - x_hat * tl.load(own + 3)) * inverse_std
        pointers = dx[0] + sample * dx[1] + rows.to(tl.int64)[:, None] * dx[3]
        tl.store(pointers + columns.to(tl.int64)[None, :] * dx[4], grad, inside)
    tl.store(weight_grads + sample * d + columns, tl.sum(weight_terms, 0), columns < d)
    tl.store(bias_grads + sample * d + columns, tl.sum(bias_terms, 0), columns < d)
