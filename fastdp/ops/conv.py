"""Ops for convolutions over one to three axes: input `[B,C,...]`, output gradients `[B,P,...]`."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from fastdp.kernels.geometry import ConvGeometry
from fastdp.ops import checks, formed, formulas
from fastdp.ops.checks import zeros
from fastdp.ops.library import launch, launch_in_place, operator


def _geometry(*settings: Any) -> ConvGeometry:
    kernel_size, stride, padding, dilation = map(tuple, settings[:4])
    return ConvGeometry(kernel_size, stride, padding, dilation, settings[4])


def _with_geometry(formula: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *args: formula(*args[:-5], _geometry(*args[-5:]))


def check_images(x: Tensor, g: Tensor, *settings: Any) -> tuple[ConvGeometry, tuple[int, ...]]:
    """Checks a convolution's arguments, and returns its geometry and its weight's shape."""
    checks.dense("activations", x, x)
    checks.dense("output_grads", g, x, (x.dtype,))
    if not 3 <= x.dim() <= 5 or g.dim() != x.dim():
        raise ValueError(
            "activations and output_grads must have shape [B, channels, ...] with the same one to "
            f"three spatial axes, not {list(x.shape)} and {list(g.shape)}"
        )
    geometry = _geometry(*settings)
    for name, values, least in zip(geometry._fields, settings, (1, 1, 0, 1), strict=False):
        if len(values) != x.dim() - 2 or min(values) < least:
            raise ValueError(f"{name} must be {x.dim() - 2} integers ≥ {least}, not {values}")
    if geometry.groups < 1 or x.shape[1] % geometry.groups or g.shape[1] % geometry.groups:
        raise ValueError(
            f"groups={geometry.groups} must divide {x.shape[1]} input and {g.shape[1]} output "
            "channels"
        )
    output_size = geometry.output_size(x.shape[2:])
    if any(size < 1 for size in output_size):
        raise ValueError(f"kernel_size {settings[0]} does not fit activations {list(x.shape)}")
    checks.shape("output_grads", g, (x.shape[0], g.shape[1], *output_size))
    return geometry, geometry.weight_shape(x.shape[1], g.shape[1])


def marked_ghost_norms(x: Tensor, g: Tensor, *settings: Any) -> Tensor:
    """The squared norms `[B]`, as `numerics.marked` returns them. This is internal."""
    geometry, _ = check_images(x, g, *settings)
    return launch("conv_ghost_norms", (x, g), (x, g, geometry), lambda: zeros(x, x.shape[0]))


@operator(_with_geometry(formulas.conv_ghost_norms))
def conv_ghost_norms(
    activations: Tensor,
    output_grads: Tensor,
    kernel_size: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    groups: int,
) -> Tensor:
    """Computes each sample's squared gradient norm ‖gᵢ‖² for a convolution, without forming gᵢ.

    It is ⟨AᵢAᵢᵀ, GᵢGᵢᵀ⟩, summed over the groups, where the rows of Aᵢ are the input's patches.
    Takes the input `[B,C,*size]` and output gradients `[B,P,*output_size]`, with one to three
    spatial axes, and returns `[B]`. Rows that cancel are treated as in `linear_ghost_norms`.

    `kernel_size`, `stride`, `padding` and `dilation` have one entry for each spatial axis. Padding
    is with zeros and the same at both ends: for any other kind, pad the input first.

    Raises:
        ValueError: If `groups` does not divide C and P, or `output_size` is not the one that these
            settings give.

    Example:
        >>> import torch
        >>> from fastdp import ops
        >>> x, g = torch.tensor([[[1.0, 2.0, 2.0]]]), torch.ones(1, 1, 2)
        >>> ops.conv_ghost_norms(x, g, [2], [1], [0], [1], groups=1).round(decimals=2).tolist()
        [25.0]
    """
    settings = kernel_size, stride, padding, dilation, groups
    marked = marked_ghost_norms(activations, output_grads, *settings)
    form = functools.partial(formed.conv_formed, activations, output_grads, _geometry(*settings))
    return formed.upper_bounds(marked, form, [math.prod(output_grads.shape[2:])])


@operator(_with_geometry(formulas.conv_sample_grads))
def conv_sample_grads(
    activations: Tensor,
    output_grads: Tensor,
    kernel_size: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    groups: int,
) -> tuple[Tensor, Tensor]:
    """Computes each sample's gradient gᵢ of a convolution's weight, and its squared norm.

    The arguments and errors are those of `conv_ghost_norms`. Returns the gradients
    `[B, P, C/groups, *kernel_size]` and the squared norms `[B]`. The norms are taken of the
    returned values, so they need no margin.

    Example:
        >>> import torch
        >>> from fastdp import ops
        >>> x, g = torch.tensor([[[1.0, 2.0, 2.0]]]), torch.ones(1, 1, 2)
        >>> grads, squares = ops.conv_sample_grads(x, g, [2], [1], [0], [1], groups=1)
        >>> grads.tolist(), squares.tolist()
        ([[[[3.0, 4.0]]]], [25.0])
    """
    data = (activations, output_grads)
    geometry, shape = check_images(*data, kernel_size, stride, padding, dilation, groups)
    samples = activations.shape[0]
    return launch(
        "conv_sample_grads",
        data,
        (*data, geometry),
        lambda: (zeros(activations, samples, *shape), zeros(activations, samples)),
    )


@operator(_with_geometry(formulas.conv_clipped_sum))
def conv_clipped_sum(
    activations: Tensor,
    output_grads: Tensor,
    factors: Tensor,
    kernel_size: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    groups: int,
) -> Tensor:
    """Computes the clipped sum Σ cᵢgᵢ of a convolution's weight, without holding each gᵢ.

    Takes `factors [B]`; the other arguments and the errors are those of `conv_ghost_norms`. Returns
    `[P, C/groups, *kernel_size]`. A sample whose factor is zero adds exactly zero.

    Example:
        >>> import torch
        >>> from fastdp import ops
        >>> x, g = torch.tensor([[[1.0, 2.0, 2.0]]]), torch.ones(1, 1, 2)
        >>> ops.conv_clipped_sum(x, g, torch.tensor([0.5]), [2], [1], [0], [1], groups=1).tolist()
        [[[1.5, 2.0]]]
    """
    data = (activations, output_grads)
    geometry, shape = check_images(*data, kernel_size, stride, padding, dilation, groups)
    checks.factors(factors, activations)
    args = (*data, geometry, factors, None)
    return launch("conv_clipped_sum", data, args, lambda: zeros(activations, *shape))


@operator(mutates=["out"])
def conv_clip_accumulate_(
    out: Tensor,
    activations: Tensor,
    output_grads: Tensor,
    factors: Tensor,
    kernel_size: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    groups: int,
) -> None:
    """Adds a convolution's clipped sum Σ cᵢgᵢ to `out [P, C/groups, *kernel_size]` in place.

    The other arguments, the guarantee and the errors are those of `conv_clipped_sum`.

    Example:
        >>> import torch
        >>> from fastdp import ops
        >>> out, x, g = torch.ones(1, 1, 2), torch.tensor([[[1.0, 2.0, 2.0]]]), torch.ones(1, 1, 2)
        >>> ops.conv_clip_accumulate_(out, x, g, torch.tensor([0.5]), [2], [1], [0], [1], groups=1)
        >>> out.tolist()
        [[[2.5, 3.0]]]
    """
    data = (activations, output_grads)
    geometry, shape = check_images(*data, kernel_size, stride, padding, dilation, groups)
    checks.factors(factors, activations)
    checks.accumulator("out", out, activations, shape)
    launch_in_place("conv_clipped_sum", data, (*data, geometry, factors, out), [out])
