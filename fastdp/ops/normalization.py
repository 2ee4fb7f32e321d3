"""Backward of the normalisation layers, with the gradients of weight and bias left per sample."""

from torch import Tensor

from fastdp.ops import checks
from fastdp.ops.checks import zeros
from fastdp.ops.library import launch, operator


def _backward(
    kernel: str, x: Tensor, g: Tensor, weight: Tensor, axis: int, *settings: object
) -> tuple[Tensor, Tensor, Tensor]:
    """For x with three axes, of which `axis` is the weight's."""
    shape, kind = x.shape, checks.kind_of(x)
    width = shape[axis]
    checks.dense("activations", x, x)
    # Training calls this for each layer, nearly always with operands that are alike.
    for name, tensor in ("output_grads", g), ("weight", weight):
        if checks.kind_of(tensor) != kind:
            checks.dense(name, tensor, x, checks.mixable(x))
    if g.shape != shape or weight.shape != (width,):
        checks.shape("output_grads", g, shape)
        checks.shape("weight", weight, (width,))
    return launch(
        kernel,
        [x],
        (x, g, weight, *settings),
        lambda: (x.new_zeros(shape), zeros(x, shape[0], width), zeros(x, shape[0], width)),
    )


def row_backward(
    x: Tensor, g: Tensor, weight: Tensor, eps: float, centred: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """`row_norm_backward` without the dispatcher, which takes longer than a small kernel."""
    checks.axes("activations", x, "B", "T", "d")
    checks.positive("eps", eps, or_zero=True)
    return _backward("row_norm_backward", x, g, weight, 2, eps, centred)


@operator()
def row_norm_backward(
    activations: Tensor, output_grads: Tensor, weight: Tensor, eps: float, centred: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """Computes the backward of LayerNorm (`centred`) or RMSNorm, with per-sample parameter grads.

    The forward is y = x̂·weight + bias, where x̂ is each row of x normalised with `eps`. Takes the
    layer's input x `[B,T,d]`, its output gradients g `[B,T,d]` and `weight [d]`. They may mix fp32
    and 16 bits, as under autocast.

    Returns the input gradient, in the shape and dtype of x, and each sample's gradients of the
    weight, Σₜ g·x̂, and of the bias, Σₜ g, both `[B,d]`.

    Raises:
        FastDPError: When a result is differentiated: this op has no derivative.

    Example:
        >>> import torch
        >>> from fastdp import ops
        >>> x, g = torch.tensor([[[1.0, 3.0]]]), torch.tensor([[[2.0, 4.0]]])
        >>> _, dw, db = ops.row_norm_backward(x, g, torch.ones(2), eps=0.0, centred=True)
        >>> dw.tolist(), db.tolist()
        ([[-2.0, 4.0]], [[2.0, 4.0]])
    """
    return row_backward(activations, output_grads, weight, eps, centred)


@operator()
def group_norm_backward(
    activations: Tensor, output_grads: Tensor, weight: Tensor, groups: int, eps: float
) -> tuple[Tensor, Tensor, Tensor]:
    """Computes the backward of GroupNorm, with per-sample gradients of the weight and the bias.

    The forward is y = x̂·weight + bias, where x̂ is each group of channels of x normalised with
    `eps`. InstanceNorm is `groups=C`. Takes the layer's input x and its output gradients g, both
    `[B,C,pixels]`, and `weight [C]`. They may mix fp32 and 16 bits, as under autocast.

    Returns the input gradient, in the shape and dtype of x, and each sample's gradients of the
    weight, Σ g·x̂, and of the bias, Σ g. Those are summed over the pixels, to `[B,C]`.

    Raises:
        ValueError: If `groups` does not divide C.
        FastDPError: When a result is differentiated: this op has no derivative.

    Example:
        >>> import torch
        >>> from fastdp import ops
        >>> x, g = torch.tensor([[[1.0, 3.0]]]), torch.tensor([[[2.0, 4.0]]])
        >>> _, dw, db = ops.group_norm_backward(x, g, torch.ones(1), groups=1, eps=0.0)
        >>> dw.tolist(), db.tolist()
        ([[2.0]], [[6.0]])
    """
    checks.axes("activations", activations, "B", "C", "pixels")
    checks.positive("eps", eps, or_zero=True)
    width = activations.shape[1]
    if groups < 1 or width % groups:
        raise ValueError(f"groups={groups} must divide the {width} channels")
    return _backward("group_norm_backward", activations, output_grads, weight, 1, groups, eps)
