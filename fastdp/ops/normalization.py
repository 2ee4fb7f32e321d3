"""Backward of the normalisation layers, with the gradients of weight and bias left per sample."""

from torch import Tensor

from fastdp.ops import checks
from fastdp.ops.checks import zeros
from fastdp.ops.library import launch, operator


def _backward(
    kernel: str, x: Tensor, g: Tensor, weight: Tensor, width: int, *settings: object
) -> tuple[Tensor, Tensor, Tensor]:
    checks.dense("activations", x, x)
    dtypes = checks.mixable(x)
    checks.dense("output_grads", g, x, dtypes)
    checks.dense("weight", weight, x, dtypes)
    checks.shape("output_grads", g, x.shape)
    checks.shape("weight", weight, (width,))
    shape = (x.shape[0], width)
    return launch(
        kernel,
        [x],
        (x, g, weight, *settings),
        lambda: (x.new_zeros(x.shape), zeros(x, *shape), zeros(x, *shape)),
    )


@operator()
def row_norm_backward(
    activations: Tensor, output_grads: Tensor, weight: Tensor, eps: float, centred: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """LayerNorm (`centred`) or RMSNorm on `[B,T,d]`.

    Returns the input gradient, and the per-sample gradients `[B,d]` of weight and bias.
    """
    checks.axes("activations", activations, "B", "T", "d")
    checks.positive("eps", eps, or_zero=True)
    width = activations.shape[2]
    return _backward("row_norm_backward", activations, output_grads, weight, width, eps, centred)


@operator()
def group_norm_backward(
    activations: Tensor, output_grads: Tensor, weight: Tensor, groups: int, eps: float
) -> tuple[Tensor, Tensor, Tensor]:
    """GroupNorm on `[B,C,pixels]`; InstanceNorm is `groups=C`.

    Returns the input gradient, and the per-sample gradients `[B,C]` of weight and bias.
    """
    checks.axes("activations", activations, "B", "C", "pixels")
    checks.positive("eps", eps, or_zero=True)
    width = activations.shape[1]
    if groups < 1 or width % groups:
        raise ValueError(f"groups={groups} must divide the {width} channels")
    return _backward("group_norm_backward", activations, output_grads, weight, width, groups, eps)
