"""The kernels' jobs as plain PyTorch calls in the input's own precision.

They are yardsticks for speed. Having no margins and rounding as they go, they break the bound.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fastdp.kernels.geometry import ConvGeometry
from fastdp.kernels.reference.conv import patches, pixels


def _squares(grads: Tensor) -> Tensor:
    return torch.linalg.vector_norm(grads.flatten(1), dim=1, dtype=torch.float32).square()


def _scaled(g: Tensor, factors: Tensor) -> Tensor:
    return g * factors.to(g.dtype).view(-1, *[1] * (g.dim() - 1))


def _added(total: Tensor, out: Tensor | None) -> Tensor:
    return total if out is None else out.add_(total)


def _weight_gradient(x: Tensor, g: Tensor, geometry: ConvGeometry) -> Tensor:
    weight = x.new_empty(geometry.weight_shape(x.shape[1], g.shape[1]))
    _, stride, padding, dilation, groups = geometry
    return torch.ops.aten.convolution_backward(
        g, x, weight, None, stride, padding, dilation, False, [0], groups, [False, True, False]
    )[1]


def linear_ghost_norms(a: Tensor, g: Tensor) -> Tensor:
    return ((a @ a.mT) * (g @ g.mT)).flatten(1).sum(1, dtype=torch.float32)


def linear_stream_norms(a: Tensor, g: Tensor, mask: Tensor | None) -> Tensor:
    return _squares(g.mT @ a if mask is None else (g.mT @ a).mul_(mask))


def linear_sample_grads(a: Tensor, g: Tensor) -> tuple[Tensor, Tensor]:
    grads = g.mT @ a
    return grads, _squares(grads)


def linear_clipped_sum(a: Tensor, g: Tensor, factors: Tensor, out: Tensor | None) -> Tensor:
    if a.shape[2] < g.shape[2]:
        a = _scaled(a, factors)
    else:
        g = _scaled(g, factors)
    return _added(g.flatten(0, 1).T @ a.flatten(0, 1), out)


def grouped_ghost_norms(
    activations: list[Tensor], output_grads: list[Tensor], biases: list[bool]
) -> tuple[Tensor, Tensor]:
    squares = torch.stack(list(map(linear_ghost_norms, activations, output_grads)))
    marked = (g for g, bias in zip(output_grads, biases, strict=True) if bias)
    return squares, torch.cat([g.sum(1) for g in marked], 1)


def grouped_clipped_sums(
    activations: list[Tensor], output_grads: list[Tensor], factors: Tensor, outs: None
) -> list[Tensor]:
    layers = zip(activations, output_grads, strict=True)
    return [linear_clipped_sum(a, g, factors, None) for a, g in layers]


def conv_ghost_norms(x: Tensor, g: Tensor, geometry: ConvGeometry) -> Tensor:
    return linear_ghost_norms(patches(x, geometry), pixels(g, geometry.groups))


def conv_kept_grads(x: Tensor, g: Tensor, geometry: ConvGeometry) -> Tensor:
    side_by_side = geometry._replace(groups=geometry.groups * len(x))
    grads = _weight_gradient(x.flatten(0, 1)[None], g.flatten(0, 1)[None], side_by_side)
    return grads.unflatten(0, (len(x), -1))


def conv_sample_grads(x: Tensor, g: Tensor, geometry: ConvGeometry) -> tuple[Tensor, Tensor]:
    grads = conv_kept_grads(x, g, geometry)
    return grads, _squares(grads)


def conv_clipped_sum(
    x: Tensor, g: Tensor, geometry: ConvGeometry, factors: Tensor, out: Tensor | None
) -> Tensor:
    return _added(_weight_gradient(x, _scaled(g, factors), geometry), out)


def add_noise(tensors: list[Tensor], std: float, divisor: float, *stream: Any) -> None:
    """From torch's generator, which is not cryptographic."""
    torch._foreach_add_(tensors, [torch.randn_like(tensor) for tensor in tensors], alpha=std)
    torch._foreach_div_(tensors, divisor)


_ALL: tuple[Callable[..., Any], ...] = (
    linear_ghost_norms,
    linear_stream_norms,
    linear_sample_grads,
    linear_clipped_sum,
    grouped_ghost_norms,
    grouped_clipped_sums,
    conv_ghost_norms,
    conv_kept_grads,
    conv_sample_grads,
    conv_clipped_sum,
    add_noise,
)
PLAIN = {run.__name__: run for run in _ALL}
