"""Convolutions as implicit GEMMs. `reference/conv.py` specifies each function."""

from typing import Any

import torch
from torch import Tensor

from fastdp.kernels.geometry import ConvGeometry
from fastdp.kernels.triton import factored

_cudnn: Any = torch.backends.cudnn


def layer(x: Tensor, g: Tensor, geometry: ConvGeometry) -> factored.Layer:
    groups, axes = geometry.groups, x.dim() - 2
    channels, p = x.shape[1] // groups, g.shape[1] // groups
    spatial = zip(x.shape[2:], g.shape[2:], *geometry[:4], x.stride()[2:], strict=True)
    # A view for channels-first and channels-last alike.
    g = g.flatten(2)
    return factored.Layer(
        a=(x, x.stride(0), channels * x.stride(1), 0, x.stride(1)),
        g=(g, g.stride(0), p * g.stride(1), g.stride(2), g.stride(1)),
        B=len(x),
        T=g.shape[2],
        d=channels * geometry.taps,
        p=p,
        tf32=_cudnn.conv.fp32_precision == "tf32",
        groups=groups,
        window=(channels, geometry.taps, *(n for axis in reversed(list(spatial)) for n in axis)),
        axes=axes,
        channels_last=x.stride(1) == 1,
    )


def conv_ghost_norms(x: Tensor, g: Tensor, geometry: ConvGeometry) -> Tensor:
    return factored.ghost_norms(layer(x, g, geometry))


def conv_sample_grads(x: Tensor, g: Tensor, geometry: ConvGeometry) -> tuple[Tensor, Tensor]:
    grads, squares = factored.sample_grads(layer(x, g, geometry))
    return grads.view(len(x), *geometry.weight_shape(x.shape[1], g.shape[1])), squares


def conv_clipped_sum(
    x: Tensor, g: Tensor, geometry: ConvGeometry, factors: Tensor, out: Tensor | None
) -> Tensor:
    shape = geometry.weight_shape(x.shape[1], g.shape[1])
    return factored.clipped_sum(layer(x, g, geometry), factors, shape, out)
