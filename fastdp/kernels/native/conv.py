"""Per-sample gradients of convolutions: all of them on a CPU, depthwise ones on a GPU."""

import math

from torch import Tensor

from fastdp.kernels.geometry import ConvGeometry
from fastdp.kernels.native import arguments
from fastdp.kernels.native.arguments import DTYPES, data, new_floats, rows
from fastdp.kernels.native.extension import compiled

# With more outputs to a channel, a GEMM makes better use of the input.
MAX_CUDA_MULTIPLIER = 4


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


def conv_sample_grads(x: Tensor, g: Tensor, geometry: ConvGeometry) -> tuple[Tensor, Tensor]:
    shape, g_shape, flat = x.shape, g.shape, g.flatten(2)
    grads = new_floats(x, shape[0], *geometry.weight_shape(shape[1], g_shape[1]))
    norms = new_floats(x, shape[0])
    compiled.conv_sample_grads(
        arguments.target(x),
        data(x),
        shape,
        x.stride(),
        rows(flat),
        g_shape,
        geometry,
        grads.data_ptr(),
        norms.data_ptr(),
    )
    return grads, norms
