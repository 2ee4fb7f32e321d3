"""Linear layers. `reference/linear.py` specifies each function."""

import torch
from torch import Tensor

from fastdp.kernels.triton import factored


def _layer(a: Tensor, g: Tensor) -> factored.Layer:
    (B, T, d), p = a.shape, g.shape[2]
    a_rows, g_rows = ((x, x.stride(0), 0, x.stride(1), x.stride(2)) for x in (a, g))
    tf32 = torch.backends.cuda.matmul.fp32_precision == "tf32"
    return factored.Layer(a_rows, g_rows, B, T, d, p, tf32)


def linear_ghost_norms(a: Tensor, g: Tensor) -> Tensor:
    return factored.ghost_norms(_layer(a, g))


def linear_stream_norms(a: Tensor, g: Tensor, mask: Tensor | None) -> Tensor:
    return factored.stream_norms(_layer(a, g), mask)


def linear_sample_grads(a: Tensor, g: Tensor) -> tuple[Tensor, Tensor]:
    return factored.sample_grads(_layer(a, g))


def linear_clipped_sum(a: Tensor, g: Tensor, factors: Tensor, out: Tensor | None) -> Tensor:
    return factored.clipped_sum(_layer(a, g), factors, (g.shape[2], a.shape[2]), out)
