"""Token losses with one value per sample, which depends on that sample alone.

The stock losses divide by the number of valid tokens in the whole batch, so one sample's padding
changes every other sample's gradient.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from fastdp._engine import model_outputs
from fastdp._engine.interception.origins import mark_data
from fastdp._engine.sites.cross_entropy import summed_losses
from fastdp._torch_compat.distributed import is_dtensor
from fastdp._torch_compat.runtime import without_torch_function
from fastdp.errors import FastDPError
from fastdp.kernels.numerics import wide

__all__ = ["causal_lm_loss", "fused_cross_entropy", "token_cross_entropy"]


def token_cross_entropy(
    logits: Tensor,
    labels: Tensor,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Tensor:
    """Each sample's cross-entropy `[B]`, in at least float32.

    Args:
        logits: `[B, ..., V]`, with the classes last.
        labels: `[B, ...]`.
        ignore_index: Tokens with this label do not count. A sample with no other has loss zero.
        reduction: The "mean" or the "sum" over the sample's own valid tokens.
        label_smoothing: As in `torch.nn.functional.cross_entropy`.

    Raises:
        TypeError, ValueError: If the dtypes or the shapes are not these.

    Example:
        >>> logits, labels = torch.zeros(2, 3, 4), torch.tensor([[0, 1, 2], [3, -100, -100]])
        >>> fastdp.losses.token_cross_entropy(logits, labels, reduction="sum")  # log 4 a token
        tensor([4.1589, 1.3863])
    """
    _check(logits, labels)
    _check_options(reduction, label_smoothing)
    labels = labels.to(logits.device, torch.long).unsqueeze(-1).flatten(1)  # [B, T]
    tokens = F.cross_entropy(
        logits.to(wide(logits.dtype)).flatten(0, -2),
        labels.flatten(),
        ignore_index=ignore_index,
        reduction="none",
        label_smoothing=label_smoothing,
    )
    sums = tokens.view(labels.shape).sum(1)
    return sums if reduction == "sum" else sums / (labels != ignore_index).sum(1).clamp(min=1)


def causal_lm_loss(
    logits: Tensor,
    labels: Tensor,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Tensor:
    """`token_cross_entropy` in which position t of `logits [B, ..., T, V]` predicts label t + 1.

    `labels [B, ..., T]` are the input ids, with `ignore_index` on padding and on any prompt.

    Example:
        >>> logits, ids = torch.zeros(2, 3, 4), torch.tensor([[0, 1, 2], [3, 1, -100]])
        >>> fastdp.losses.causal_lm_loss(logits, ids, reduction="sum")  # Two predictions, and one.
        tensor([2.7726, 1.3863])
    """
    _check(logits, labels)
    return token_cross_entropy(
        logits,
        _following(labels, ignore_index),
        ignore_index=ignore_index,
        reduction=reduction,
        label_smoothing=label_smoothing,
    )


def fused_cross_entropy(
    hidden: Tensor,
    weight: Tensor,
    labels: Tensor,
    bias: Tensor | None = None,
    *,
    shift: bool = False,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Tensor:
    """`token_cross_entropy(F.linear(hidden, weight, bias), labels)`, a few samples at a time.

    The logits `[B, ..., V]` never exist as a whole: they are computed once more when the clip
    factors are known. With `shift` it is `causal_lm_loss` instead.

    Args:
        hidden: `[B, ..., d]`, the input of the output layer.
        weight: `[V, d]`.
        labels: `[B, ...]`.
        bias: `[V]`, if the layer has one.

    Raises:
        FastDPError: If `weight` is sharded. Under FSDP2, call this inside the model's forward.
        TypeError, ValueError: If the dtypes or the shapes are not these.

    Example:
        >>> head, hidden = nn.Linear(8, 100), torch.randn(2, 5, 8)
        >>> clipper, labels = fastdp.Clipper(head, 1.0), torch.randint(100, (2, 5))
        >>> losses = fastdp.losses.fused_cross_entropy(hidden, head.weight, labels, head.bias)
        >>> losses.shape
        torch.Size([2])
        >>> clipper.backward(losses)
    """
    _check(hidden, labels, "hidden")
    _check_options(reduction, label_smoothing)
    if not isinstance(weight, Tensor) or not isinstance(bias, Tensor | None):
        raise TypeError("weight and bias must be tensors, such as model.lm_head.weight")
    if is_dtensor(weight) or is_dtensor(bias):
        raise FastDPError(
            "fused_cross_entropy got a weight or bias that is sharded (a DTensor). Under FSDP2, "
            "call it inside the forward of the module that was sharded with them, where they are "
            "gathered."
        )
    if weight.shape[1:] != hidden.shape[-1:] or (
        bias is not None and bias.shape != weight.shape[:1]
    ):
        raise ValueError(
            f"weight must have shape [V, {hidden.shape[-1]}] and bias [V], not "
            f"{list(weight.shape)} and {None if bias is None else list(bias.shape)}"
        )
    labels = _following(labels, ignore_index) if shift else labels
    if not labels.numel():
        return token_cross_entropy(F.linear(hidden, weight, bias), labels)
    with without_torch_function():
        labels = labels.to(hidden.device, torch.long).reshape(len(labels), -1)
        rows, valid = hidden.reshape(*labels.shape, -1), labels != ignore_index
        sums = summed_losses(rows, weight, bias, labels, valid, label_smoothing)
        losses = sums if reduction == "sum" else sums / valid.sum(1).clamp(min=1)
    if calls := model_outputs.calls_behind(hidden):
        model_outputs.mark([losses], calls)
    return mark_data(losses)


def _following(labels: Tensor, ignore_index: int) -> Tensor:
    """Shifts the labels left. Shifting the logits would copy them, and their gradient too."""
    if labels.dim() < 2:
        raise ValueError(f"labels must have shape [B, ..., T], not {list(labels.shape)}")
    return F.pad(labels.long(), (0, 1), value=ignore_index)[..., 1:]


def _check_options(reduction: str, label_smoothing: float) -> None:
    if reduction not in ("mean", "sum"):
        raise ValueError(f"reduction must be 'mean' or 'sum', not {reduction!r}")
    if not 0 <= label_smoothing <= 1:
        raise ValueError(f"label_smoothing must be from 0 to 1, not {label_smoothing!r}")


def _check(logits: Tensor, labels: Tensor, what: str = "logits") -> None:
    for name, value in ((what, logits), ("labels", labels)):
        if not isinstance(value, Tensor):
            raise TypeError(f"{name} must be a tensor, not {type(value).__name__}")
    if not logits.is_floating_point() or labels.is_floating_point() or labels.is_complex():
        raise TypeError(
            f"{what} must be floating point and labels integers, not {logits.dtype} and "
            f"{labels.dtype}"
        )
    if logits.dim() < 2 or logits.shape[:-1] != labels.shape:
        raise ValueError(
            f"{what} must have shape [B, ..., n] and labels [B, ...], not {list(logits.shape)} "
            f"and {list(labels.shape)}"
        )
