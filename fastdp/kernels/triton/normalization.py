"""Normalisation layers. `reference/normalization.py` specifies each function."""

import torch
from torch import Tensor

from fastdp.kernels.triton.launch import cdiv, launch


def _statistics(x: Tensor, g: Tensor, weight: Tensor, eps: float, centred: bool) -> Tensor:
    """From `[B, groups, height, width]` views."""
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
    """From `[B,T,d]` views. Fills `dx`."""
    (B, T, d), groups = x.shape, stats.shape[1]
    rows, tile = (16, 64) if by_row else (128, 4)
    weight_grads, bias_grads = stats.new_empty(B, d), stats.new_empty(B, d)
    x_rows, g_rows, dx_rows = ((t, t.stride(0), 0, *t.stride()[1:]) for t in (x, g, dx))
    launch(
        "normalization.gradients", B * cdiv(d, tile), x.device, x_rows, g_rows,
        weight.contiguous(), stats, dx_rows, weight_grads, bias_grads,
        T, d, groups, 1 if by_row else d // groups, BY_ROW=by_row, ROWS=rows, TILE=tile,
    )  # fmt: skip
    return weight_grads, bias_grads


def row_norm_backward(
    x: Tensor, g: Tensor, weight: Tensor, eps: float, centred: bool
) -> tuple[Tensor, Tensor, Tensor]:
    stats = _statistics(x[:, :, None], g[:, :, None], weight, eps, centred)
    dx = x.new_empty(x.shape)
    return dx, *_gradients(x, g, weight, stats, dx, by_row=True)


def group_norm_backward(
    x: Tensor, g: Tensor, weight: Tensor, groups: int, eps: float
) -> tuple[Tensor, Tensor, Tensor]:
    x_groups, g_groups = x.unflatten(1, (groups, -1)), g.unflatten(1, (groups, -1))
    stats = _statistics(x_groups, g_groups, weight.reshape(groups, -1, 1), eps, centred=True)
    dx = x.new_empty(x.shape)
    return dx, *_gradients(x.mT, g.mT, weight, stats, dx.mT, by_row=False)
