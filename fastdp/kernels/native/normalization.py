"""Backward of the normalisation layers on a CPU."""

import torch
from torch import Tensor

from fastdp.kernels.native import arguments
from fastdp.kernels.native.arguments import DTYPES, data, new_floats
from fastdp.kernels.native.extension import compiled

# A small batch of long sequences is cut into about this many tasks. The cut ignores the number of
# threads, so the result does too.
_TASKS, _FEWEST_ROWS = 32, 128


def accepts_norm(x: Tensor, g: Tensor, weight: Tensor, *options: object) -> bool:
    return x.is_cpu and x.dtype in DTYPES and g.dtype in DTYPES and weight.dtype in DTYPES


def row_norm_backward(
    x: Tensor, g: Tensor, weight: Tensor, eps: float, centred: bool
) -> tuple[Tensor, Tensor, Tensor]:
    x, g, weight = x.contiguous(), g.contiguous(), weight.float().contiguous()
    samples, rows, d = shape = x.shape
    parts = max(1, min(_TASKS // samples, rows // _FEWEST_ROWS))
    dx = torch.empty_like(x)
    weight_grads = weight.new_empty(samples * parts, d)
    bias_grads = torch.empty_like(weight_grads)
    compiled.row_norm_backward(
        arguments.target(x),
        data(x),
        data(g),
        data(dx),
        weight.data_ptr(),
        shape,
        parts,
        eps,
        centred,
        weight_grads.data_ptr(),
        bias_grads.data_ptr(),
    )
    if parts == 1:
        return dx, weight_grads, bias_grads
    return dx, weight_grads.view(-1, parts, d).sum(1), bias_grads.view(-1, parts, d).sum(1)


def group_norm_backward(
    x: Tensor, g: Tensor, weight: Tensor, groups: int, eps: float
) -> tuple[Tensor, Tensor, Tensor]:
    x, g, weight = x.contiguous(), g.contiguous(), weight.float().contiguous()
    samples, channels, _ = shape = x.shape
    dx = torch.empty_like(x)
    weight_grads, bias_grads = new_floats(x, samples, channels), new_floats(x, samples, channels)
    compiled.group_norm_backward(
        arguments.target(x),
        data(x),
        data(g),
        data(dx),
        weight.data_ptr(),
        shape,
        groups,
        eps,
        weight_grads.data_ptr(),
        bias_grads.data_ptr(),
    )
    return dx, weight_grads, bias_grads
