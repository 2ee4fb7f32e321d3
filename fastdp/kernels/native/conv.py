"""Convolutions: every kernel on a CPU, and depthwise per-sample gradients on a GPU."""

import math
from typing import Any

from torch import Tensor

from fastdp.kernels.geometry import ConvGeometry
from fastdp.kernels.native import arguments, panels
from fastdp.kernels.native.arguments import DTYPES, data, new_floats, rows
from fastdp.kernels.native.extension import compiled

# With more outputs to a channel, a GEMM makes better use of the input.
MAX_CUDA_MULTIPLIER = 4
MAX_GHOST_PATCHES = 64


def is_depthwise(x: Tensor, g: Tensor, geometry: ConvGeometry) -> bool:
    return x.shape[1] == geometry.groups and g.shape[1] <= MAX_CUDA_MULTIPLIER * geometry.groups


def accepts_conv(x: Tensor, g: Tensor, geometry: ConvGeometry) -> bool:
    if x.dtype not in DTYPES or g.dtype is not x.dtype:
        return False
    if x.is_cpu:
        return True
    # The CUDA kernel counts the pixels of one padded channel in 32 bits.
    pixels = math.prod(n + 2 * pad for n, pad in zip(x.shape[2:], geometry.padding, strict=True))
    return is_depthwise(x, g, geometry) and pixels < 2**30


def _operands(x: Tensor, g: Tensor, flat: Tensor, geometry: ConvGeometry) -> Any:
    """Packs a convolution's arguments for the compiled module.

    `flat` is `g` as `[B,P,T]`. It may be a copy, which the caller must keep alive.
    """
    return data(x), x.shape, x.stride(), rows(flat), g.shape, geometry


def conv_sample_grads(x: Tensor, g: Tensor, geometry: ConvGeometry) -> tuple[Tensor, Tensor]:
    samples, flat = x.shape[0], g.flatten(2)
    grads = new_floats(x, samples, *geometry.weight_shape(x.shape[1], g.shape[1]))
    norms, operands = new_floats(x, samples), _operands(x, g, flat, geometry)
    compiled.conv_sample_grads(arguments.target(x), operands, grads.data_ptr(), norms.data_ptr())
    return grads, norms


def accepts_ghost(x: Tensor, g: Tensor, geometry: ConvGeometry) -> bool:
    if not x.is_cpu or x.dtype not in DTYPES or math.prod(g.shape[2:]) > MAX_GHOST_PATCHES:
        return False
    by_unfolding, by_pixels = geometry.patch_gram_costs(x.shape)
    return by_unfolding <= by_pixels


def conv_ghost_norms(x: Tensor, g: Tensor, geometry: ConvGeometry) -> Tensor:
    norms, flat = new_floats(x, x.shape[0]), g.flatten(2)
    compiled.conv_ghost_norms(
        arguments.target(x), _operands(x, g, flat, geometry), norms.data_ptr()
    )
    return norms


def accepts_sum(
    x: Tensor, g: Tensor, geometry: ConvGeometry, factors: Tensor, out: Tensor | None
) -> bool:
    return panels.suit(g, x.shape[1] * geometry.taps, out) and not is_depthwise(x, g, geometry)


def conv_clipped_sum(
    x: Tensor, g: Tensor, geometry: ConvGeometry, factors: Tensor, out: Tensor | None
) -> Tensor:
    total = new_floats(x, *geometry.weight_shape(x.shape[1], g.shape[1])) if out is None else out
    flat, factors = g.flatten(2), factors.contiguous()
    operands, addresses = _operands(x, g, flat, geometry), (factors.data_ptr(), total.data_ptr())
    compiled.conv_clipped_sum(arguments.target(x), operands, *addresses, out is not None)
    return total
