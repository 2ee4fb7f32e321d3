"""Linear layers. `reference/linear.py` specifies each function."""

import torch
from torch import Tensor

from fastdp.kernels.triton import configs, factored, grouped


def layer_of(a: Tensor, g: Tensor) -> factored.Layer:
    (B, T, d), p = a.shape, g.shape[2]
    tf32 = torch.backends.cuda.matmul.fp32_precision == "tf32"
    return factored.Layer(factored.rows(a), factored.rows(g), B, T, d, p, tf32)


def linear_ghost_norms(a: Tensor, g: Tensor) -> Tensor:
    if a.shape[1] > configs.GRAM_SHORT.height and grouped.fits(a, g):
        return grouped.grouped_ghost_norms([a], [g], [False])[0].squeeze(0)
    return factored.ghost_norms(layer_of(a, g))


def linear_stream_norms(a: Tensor, g: Tensor, mask: Tensor | None) -> Tensor:
    return factored.stream_norms(layer_of(a, g), mask)


def linear_sample_grads(a: Tensor, g: Tensor) -> tuple[Tensor, Tensor]:
    return factored.sample_grads(layer_of(a, g))


def linear_clipped_sum(a: Tensor, g: Tensor, factors: Tensor, out: Tensor | None) -> Tensor:
    if grouped.fits(a, g) and not configs.packs_samples(len(a), a.shape[1], half=True):
        return grouped.grouped_clipped_sums([a], [g], factors, None if out is None else [out])[0]
    return factored.clipped_sum(layer_of(a, g), factors, (g.shape[2], a.shape[2]), out)
