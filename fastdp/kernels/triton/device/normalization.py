# ruff: noqa: ANN001, ANN201, ANN202
# mypy: ignore-errors
"""Backward of the normalisation layers. Operands are described in `tiles.py`.

With ĝ = g·weight, dx = (ĝ − mean(ĝ) − x̂·mean(ĝ·x̂)) / σ; RMSNorm leaves out mean(ĝ).
`whole_rows` and `whole_groups` read x and g once. What does not fit their registers takes
`statistics` and then `gradients`.
"""

import triton
import triton.language as tl

from fastdp.kernels.triton.device.tiles import in_multiples, load_tile


@triton.jit
def _load(operand, sample, group, rows, columns, height, width):
    return load_tile(operand, None, sample, group, rows, columns, height, width, 0, 0).to(
        tl.float32
    )


@triton.jit
def _store(operand, sample, group, rows, columns, values, inside):
    pointers = operand[0] + sample * operand[1] + group * operand[2]
    pointers += rows.to(tl.int64)[:, None] * operand[3]
    tl.store(pointers + columns.to(tl.int64)[None, :] * operand[4], values, inside)


@triton.jit
def _mean(values, count):
    return tl.sum(values, 1, keep_dims=True) / count


@triton.jit
def _backward(x, g_hat, inside, count, eps, CENTRED: tl.constexpr):
    """x̂ and dx of each row. `x`, `g_hat` and x̂ are zero past the edges."""
    if CENTRED:
        x = tl.where(inside, x - _mean(x, count), 0.0)
    inverse_std = 1 / tl.sqrt_rn(_mean(x * x, count) + eps)
    # Where eps is zero, a row past the edge has 1/σ = ∞.
    x_hat = tl.where(inside, x * inverse_std, 0.0)
    dx = g_hat - x_hat * _mean(g_hat * x_hat, count)
    if CENTRED:
        dx -= _mean(g_hat, count)
    return x_hat, dx * inverse_std


@triton.jit(do_not_specialize=["T", "share"])
def whole_rows(
    x, g, weight, dx, weight_grads, bias_grads, T, share, d, eps,
    CENTRED: tl.constexpr, HEIGHT: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    """dx `[B,T,d]`, and Σₜ g·x̂ and Σₜ g over each `share` rows, `[B, splits, d]`.

    One program takes one split of one sample, HEIGHT rows a step. HEIGHT divides `share`.
    """
    program = tl.program_id(0).to(tl.int64)
    splits = tl.cdiv(T, share)
    sample, first = program // splits, (program % splits).to(tl.int32) * share
    columns = tl.arange(0, WIDTH)
    scale = tl.load(weight + columns[None, :], columns[None, :] < d, other=0.0).to(tl.float32)
    weight_terms = tl.zeros((HEIGHT, WIDTH), tl.float32)
    bias_terms = tl.zeros((HEIGHT, WIDTH), tl.float32)
    for t in range(first, tl.minimum(first + share, T), HEIGHT):
        rows = t + tl.arange(0, HEIGHT)
        inside = (rows < T)[:, None] & (columns < d)[None, :]
        values = _load(x, sample, 0, rows, columns, T, d)
        grad = _load(g, sample, 0, rows, columns, T, d)
        x_hat, result = _backward(values, grad * scale, inside, 1.0 * d, eps, CENTRED)
        _store(dx, sample, 0, rows, columns, result, inside)
        weight_terms += grad * x_hat
        bias_terms += grad
    tl.store(weight_grads + program * d + columns, tl.sum(weight_terms, 0), columns < d)
    tl.store(bias_grads + program * d + columns, tl.sum(bias_terms, 0), columns < d)


@triton.jit
def _piece(channels, pixels, HEIGHT: tl.constexpr, EDGES: tl.constexpr, i: tl.constexpr):
    """The rows and columns of piece `i` of a group, and which of its values exist."""
    rows, columns = tl.arange(0, HEIGHT), EDGES[i] + tl.arange(0, EDGES[i + 1] - EDGES[i])
    return rows, columns, (rows < channels)[:, None] & (columns < pixels)[None, :]


@triton.jit
def _contiguous(operand, pixels):
    """Gives an operand constant strides, so that one register addresses a whole group."""
    return operand[0], operand[1], operand[2], pixels, 1


@triton.jit(do_not_specialize=["groups", "channels"])
def whole_groups(
    x, g, weight, dx, weight_grads, bias_grads, groups, channels, pixels, eps,
    HEIGHT: tl.constexpr, EDGES: tl.constexpr, MULTIPLE: tl.constexpr, FULL: tl.constexpr,
):  # fmt: skip
    """dx `[B, groups, channels, pixels]`, and Σ g·x̂ and Σ g over pixels, `[B, groups, channels]`.

    One program takes one group of one sample. It holds the pixels in pieces between EDGES, each a
    power of two wide, since padding a large group to one such width would not fit the registers.
    MULTIPLE divides the pixels and the strides. A FULL group is contiguous and fills its pieces.
    """
    x, g, dx = in_multiples(x, MULTIPLE), in_multiples(g, MULTIPLE), in_multiples(dx, MULTIPLE)
    pixels = pixels // MULTIPLE * MULTIPLE
    if FULL:
        channels, pixels = HEIGHT, EDGES[len(EDGES) - 1]
        x, g, dx = _contiguous(x, pixels), _contiguous(g, pixels), _contiguous(dx, pixels)
    program = tl.program_id(0).to(tl.int64)
    sample, group = program // groups, program % groups
    count = 1.0 * channels * pixels
    values, grads = (), ()
    for i in tl.static_range(len(EDGES) - 1):
        rows, columns, _ = _piece(channels, pixels, HEIGHT, EDGES, i)
        values += (_load(x, sample, group, rows, columns, channels, pixels),)
        grads += (_load(g, sample, group, rows, columns, channels, pixels),)
    # Only the results are summed by channel. Any more such sums make the largest groups spill.
    total, squares = 0.0, 0.0
    bias_terms, weight_terms = tl.zeros((HEIGHT,), tl.float32), tl.zeros((HEIGHT,), tl.float32)
    for i in tl.static_range(len(EDGES) - 1):
        total += tl.sum(values[i])
        bias_terms += tl.sum(grads[i], 1)
    mean, centred = total / count, ()
    for i in tl.static_range(len(EDGES) - 1):
        _, _, inside = _piece(channels, pixels, HEIGHT, EDGES, i)
        centred += (tl.where(inside, values[i] - mean, 0.0),)
        squares += tl.sum(centred[i] * centred[i])
        weight_terms += tl.sum(grads[i] * centred[i], 1)
    inverse_std = 1 / tl.sqrt_rn(squares / count + eps)
    own = tl.arange(0, HEIGHT)
    weight_terms = tl.where(own < channels, weight_terms * inverse_std, 0.0)
    tl.store(weight_grads + program * channels + own, weight_terms, own < channels)
    tl.store(bias_grads + program * channels + own, bias_terms, own < channels)
    # Both means over the group follow from the sums of its channels.
    scale = tl.load(weight + group * channels + own, own < channels, other=0.0).to(tl.float32)
    shift = tl.sum(scale * bias_terms) / count
    slope = tl.sum(scale * weight_terms) / count * inverse_std
    for i in tl.static_range(len(EDGES) - 1):
        rows, columns, inside = _piece(channels, pixels, HEIGHT, EDGES, i)
        result = (grads[i] * scale[:, None] - shift - centred[i] * slope) * inverse_std
        _store(dx, sample, group, rows, columns, result, inside)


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
    weight_terms = tl.zeros((ROWS, TILE), tl.float32)
    bias_terms = tl.zeros((ROWS, TILE), tl.float32)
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
        _store(dx, sample, 0, rows, columns, grad, inside)
    tl.store(weight_grads + sample * d + columns, tl.sum(weight_terms, 0), columns < d)
    tl.store(bias_grads + sample * d + columns, tl.sum(bias_terms, 0), columns < d)
