"""Normalisation layers. `reference/normalization.py` specifies each function."""

import math
from typing import Any

import torch
from torch import Tensor

from fastdp.kernels.triton import configs
from fastdp.kernels.triton.factored import rows as _rows
from fastdp.kernels.triton.launch import cdiv, launch


def _statistics(x: Tensor, g: Tensor, weight: Tensor, eps: float, centred: bool) -> Tensor:
    """Computes `[B, groups, 4]` statistics for `_gradients`, from `[B, groups, height, width]`."""
    stats = x.new_empty((*x.shape[:2], 4), dtype=torch.float32)
    launch(
        "normalization.statistics", stats.numel() // 4, x.device,
        *((t, *t.stride()) for t in (x, g, weight.expand_as(x))), stats, *x.shape[1:], float(eps),
        CENTRED=centred, TILE=512,
    )  # fmt: skip
    return stats


def _gradients(
    x: Tensor, g: Tensor, weight: Tensor, stats: Tensor, dx: Tensor, by_row: bool
) -> tuple[Tensor, Tensor]:
    """Fills `dx`, and returns the per-sample weight and bias gradients. Takes `[B,T,d]` views."""
    (B, T, d), groups = x.shape, stats.shape[1]
    rows, tile = (16, 64) if by_row else (128, 4)
    weight_grads, bias_grads = stats.new_empty(B, d), stats.new_empty(B, d)
    x_rows, g_rows, dx_rows = map(_rows, (x, g, dx))
    launch(
        "normalization.gradients", B * cdiv(d, tile), x.device, x_rows, g_rows,
        weight.contiguous(), stats, dx_rows, weight_grads, bias_grads,
        T, d, groups, 1 if by_row else d // groups, BY_ROW=by_row, ROWS=rows, TILE=tile,
    )  # fmt: skip
    return weight_grads, bias_grads


def row_norm_backward(
    x: Tensor, g: Tensor, weight: Tensor, eps: float, centred: bool
) -> tuple[Tensor, Tensor, Tensor]:
    B, T, d = x.shape
    dx = x.new_empty(B, T, d)
    block = configs.row_block(d)
    if block is None:
        stats = _statistics(x[:, :, None], g[:, :, None], weight, eps, centred)
        return dx, *_gradients(x, g, weight, stats, dx, by_row=True)
    share = configs.rows_per_split(B, T, block)
    splits = cdiv(T, share)
    if splits == 1:
        weight_grads = x.new_empty(B, d, dtype=torch.float32)
        sums: Any = weight_grads, torch.empty_like(weight_grads)
    else:
        sums = x.new_empty(2, B, splits, d, dtype=torch.float32)
    launch(
        "normalization.whole_rows", B * splits, x.device, _rows(x), _rows(g), weight.contiguous(),
        _rows(dx), *sums, T, share, d, float(eps),
        CENTRED=centred, HEIGHT=block.height, WIDTH=block.width, num_warps=block.warps,
    )  # fmt: skip
    weight_grads, bias_grads = sums.sum(2) if splits > 1 else sums
    return dx, weight_grads, bias_grads


def group_norm_backward(
    x: Tensor, g: Tensor, weight: Tensor, groups: int, eps: float
) -> tuple[Tensor, Tensor, Tensor]:
    (B, C, pixels), dx = x.shape, x.new_empty(x.shape)
    pieces = configs.group_pieces(C // groups, pixels)
    if pieces is not None and pieces.size > configs.SMALL_GROUP:
        x, g = x.contiguous(), g.contiguous()
    x_groups, g_groups, dx_groups = (t.unflatten(1, (groups, -1)) for t in (x, g, dx))
    if pieces is None:
        stats = _statistics(x_groups, g_groups, weight.reshape(groups, -1, 1), eps, centred=True)
        return dx, *_gradients(x.mT, g.mT, weight, stats, dx.mT, by_row=False)
    weight_grads, bias_grads = (x.new_empty((B, C), dtype=torch.float32) for _ in range(2))
    strides = (*x_groups.stride()[:3], *g_groups.stride()[:3])
    multiple = math.gcd(8, pixels, *strides) if x.stride(2) == g.stride(2) == 1 else 1
    full = pieces.size == C // groups * pixels > configs.SMALL_GROUP
    launch(
        "normalization.whole_groups", B * groups, x.device, (x_groups, *x_groups.stride()),
        (g_groups, *g_groups.stride()), weight.contiguous(), (dx_groups, *dx_groups.stride()),
        weight_grads, bias_grads, groups, C // groups, pixels, float(eps),
        HEIGHT=pieces.height, EDGES=pieces.edges, MULTIPLE=multiple, FULL=full,
        num_warps=pieces.warps,
    )  # fmt: skip
    return dx, weight_grads, bias_grads
