"""Backward of the normalisation layers, with the parameters' gradients left per sample.

With x̂ the normalised input, y = x̂·weight + bias. The statistics are taken again from `x`, which
costs a fused kernel no extra traffic and lets the forward be torch's own. `x`, `g` and `weight`
may differ in dtype, as they do under autocast. All three results are contiguous: the input
gradient in the dtype of `x`, the other two widened.
"""

from torch import Tensor

from fastdp.kernels.reference.precision import widen


def _normalise(x: Tensor, eps: float, centred: bool) -> tuple[Tensor, Tensor]:
    if centred:
        x = x - x.mean(-1, keepdim=True)
    inverse_std = (x.square().mean(-1, keepdim=True) + eps).rsqrt()
    return x * inverse_std, inverse_std


def _input_gradient(g_hat: Tensor, x_hat: Tensor, inverse_std: Tensor, centred: bool) -> Tensor:
    grad = g_hat - x_hat * (g_hat * x_hat).mean(-1, keepdim=True)
    if centred:
        grad = grad - g_hat.mean(-1, keepdim=True)
    return grad * inverse_std


def row_norm_backward(
    x: Tensor, g: Tensor, weight: Tensor, eps: float, centred: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """LayerNorm (`centred`) or RMSNorm on `[B,T,d]`: dx, Σₜ g·x̂ `[B,d]` and Σₜ g `[B,d]`."""
    g = widen(g).contiguous()
    x_hat, inverse_std = _normalise(widen(x).contiguous(), eps, centred)
    grad = _input_gradient(g * weight, x_hat, inverse_std, centred)
    return grad.to(x.dtype), (g * x_hat).sum(1), g.sum(1)


def group_norm_backward(
    x: Tensor, g: Tensor, weight: Tensor, groups: int, eps: float
) -> tuple[Tensor, Tensor, Tensor]:
    """GroupNorm on `[B,C,pixels]`: dx, Σ g·x̂ over pixels `[B,C]` and Σ g over pixels `[B,C]`."""
    g = widen(g).contiguous()
    grouped = (len(x), groups, -1)
    x_hat, inverse_std = _normalise(widen(x).contiguous().view(grouped), eps, True)
    grad = _input_gradient((g * weight[:, None]).view(grouped), x_hat, inverse_std, True)
    return grad.view(x.shape).to(x.dtype), (g * x_hat.view(x.shape)).sum(2), g.sum(2)
