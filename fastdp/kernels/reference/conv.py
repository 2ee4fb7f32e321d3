"""Convolutions: input `x [B,C,*size]` and output gradients `g [B,P,*output_size]`.

Each group is a linear layer whose T rows are the patches, with d = taps·C/groups, p = P/groups.
"""

import functools
import math
from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from fastdp.kernels import alignment, tensor_cores
from fastdp.kernels.geometry import ConvGeometry
from fastdp.kernels.reference.factors import scale_smaller
from fastdp.kernels.reference.kept import row_squares
from fastdp.kernels.reference.linear import (
    gram,
    linear_kept_grads,
    norms_from_grams,
    product,
    sample_chunks,
    summed_products,
)
from fastdp.kernels.reference.precision import widen


def _pad_trailing(tensor: Tensor, padding: tuple[int, ...]) -> Tensor:
    if not any(padding):
        return tensor
    return F.pad(tensor, [pad for pad in reversed(padding) for _ in range(2)])


def patches(x: Tensor, geometry: ConvGeometry) -> Tensor:
    """The unfolded input, `[B, groups, T, d]`."""
    axes = len(geometry.kernel_size)
    windows = _pad_trailing(x, geometry.padding)
    for axis in range(axes):
        gap = geometry.dilation[axis]
        span = gap * (geometry.kernel_size[axis] - 1) + 1
        windows = windows.unfold(2 + axis, span, geometry.stride[axis])[..., ::gap]
    rows = math.prod(windows.shape[2 : 2 + axes])
    # Positions go last for the copy, as they are the longer run of neighbouring elements.
    windows = windows.permute(0, 1, *range(2 + axes, 2 + 2 * axes), *range(2, 2 + axes))
    d = x.shape[1] // geometry.groups * geometry.taps
    return windows.reshape(x.shape[0], geometry.groups, d, rows).mT


def pixels(tensor: Tensor, groups: int) -> Tensor:
    """`[B, channels, *size]` as rows, `[B, groups, pixels, channels/groups]`."""
    return tensor.flatten(2).unflatten(1, (groups, tensor.shape[1] // groups)).mT


def _patch_gram_from_pixels(x: Tensor, geometry: ConvGeometry) -> Tensor:
    """Computes the patches' Gram `[B, groups, T, T]` without unfolding the input.

    Two patches' inner product is the sum, over the taps, of their pixels' inner products.
    """
    size = x.shape[2:]
    output_size = geometry.output_size(size)
    total = gram(pixels(x, geometry.groups)).reshape(-1, *size, *size)
    total = _pad_trailing(total, geometry.padding * 2)
    for axis, (count, step) in enumerate(zip(output_size, geometry.stride, strict=True)):
        index = [slice(None)] * total.dim()
        shifted = []
        for tap in range(geometry.kernel_size[axis]):
            start = tap * geometry.dilation[axis]
            window = slice(start, start + (count - 1) * step + 1, step)
            index[1 + axis] = index[1 + len(size) + axis] = window
            shifted.append(total[tuple(index)])
        total = sum(shifted[1:], shifted[0])
    rows = math.prod(output_size)
    return total.reshape(len(x), geometry.groups, rows, rows)


def conv_ghost_norms(x: Tensor, g: Tensor, geometry: ConvGeometry) -> Tensor:
    """Σ over groups of ⟨AAᵀ, GGᵀ⟩, as `numerics.marked` returns it: `[B]`."""
    groups = geometry.groups
    d, p = x.shape[1] // groups * geometry.taps, g.shape[1] // groups
    rows = math.prod(g.shape[2:])
    by_unfolding, by_pixels = geometry.patch_gram_costs(x.shape)
    from_pixels = by_pixels < by_unfolding
    largest = math.prod(x.shape[2:]) ** 2 if from_pixels else rows * d
    parts = []
    for i in sample_chunks(x, groups * max(rows * rows, largest)):
        if from_pixels:
            a_gram = _patch_gram_from_pixels(x[i], geometry)
        else:
            a_gram = gram(patches(x[i], geometry))
        g_gram = gram(pixels(g[i], groups))
        parts.append(norms_from_grams(a_gram, g_gram, d, p))
    return torch.cat(parts)


def _weight_gradient(x: Tensor, g: Tensor, geometry: ConvGeometry) -> Tensor:
    weight = x.new_empty(()).expand(geometry.weight_shape(x.shape[1], g.shape[1]))
    _, stride, padding, dilation, groups = geometry
    if x.dtype == torch.float64:
        # Torch's float64 kernel fails on a map of one pixel whose strides say channels-last.
        x, g = (t.contiguous().view(-1).view(t.shape) for t in (x, g))
    return torch.ops.aten.convolution_backward(
        g, x, weight, None, stride, padding, dilation, False, [0], groups, [False, True, False]
    )[1].contiguous()


def _unfolded(
    x: Tensor, g: Tensor, geometry: ConvGeometry
) -> Iterator[tuple[slice, Tensor, Tensor]]:
    """Yields, for a few samples at a time, their slice, their patches and their rows of `g`."""
    each = 1 if geometry.is_pointwise else x.shape[1] * geometry.taps * math.prod(g.shape[2:])
    for i in sample_chunks(x, each):
        yield i, patches(x[i], geometry), pixels(g[i], geometry.groups)


def _as_weights(parts: list[Tensor], x: Tensor, g: Tensor, geometry: ConvGeometry) -> Tensor:
    grads = torch.cat(parts) if len(parts) > 1 else parts[0]
    return grads.reshape(len(x), *geometry.weight_shape(x.shape[1], g.shape[1]))


def conv_rows(x: Tensor, g: Tensor, geometry: ConvGeometry) -> tuple[Tensor, Tensor]:
    """Restates a convolution with one group as a linear layer: aligned `[B,T,d]` and `[B,T,p]`.

    Either result may be a view of its input.
    """
    return alignment.aligned(patches(x, geometry)[:, 0]), alignment.aligned(pixels(g, 1)[:, 0])


def conv_sample_grads(x: Tensor, g: Tensor, geometry: ConvGeometry) -> tuple[Tensor, Tensor]:
    """Every gᵢ, contiguous `[B, *weight_shape]`, and the squared norms of those values `[B]`."""
    if tensor_cores.takes(x) and geometry.groups == 1:
        parts = [product(rows.mT, a) for _, a, rows in _unfolded(x, g, geometry)]
        grads = _as_weights(parts, x, g, geometry)
    else:
        # Treating the samples as groups of one image makes torch return a gradient for each.
        side_by_side = geometry._replace(groups=geometry.groups * len(x))
        grads = _weight_gradient(
            widen(x).flatten(0, 1)[None], widen(g).flatten(0, 1)[None], side_by_side
        ).unflatten(0, (len(x), -1))
    return grads, row_squares(grads.flatten(1))


def conv_kept_grads(x: Tensor, g: Tensor, geometry: ConvGeometry) -> Tensor:
    """`linear_kept_grads` of a convolution of one group: `[B, *weight_shape]`."""
    parts = [linear_kept_grads(a[:, 0], rows[:, 0]) for _, a, rows in _unfolded(x, g, geometry)]
    return _as_weights(parts, x, g, geometry)


def conv_clipped_sum(
    x: Tensor, g: Tensor, geometry: ConvGeometry, factors: Tensor, out: Tensor | None
) -> Tensor:
    """Σ cᵢgᵢ in the weight's shape, added to `out` (any strides) or else new and contiguous."""
    if x.is_cpu and not tensor_cores.takes(x):
        total = _weight_gradient(*scale_smaller(x, g, factors), geometry)
    else:
        # Not cuDNN: it may choose an FFT, whose rounding the bound does not allow for.
        terms = (summed_products(a, rows, factors[i]) for i, a, rows in _unfolded(x, g, geometry))
        total = functools.reduce(Tensor.add_, terms)
        total = total.view(geometry.weight_shape(x.shape[1], g.shape[1]))
    return total if out is None else out.add_(total)
