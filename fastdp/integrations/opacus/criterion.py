"""The criterion that `grad_sample_mode="ghost"` returns: its loss keeps one value per sample."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from fastdp._engine.model_outputs import calls_behind
from fastdp.errors import FastDPError
from fastdp.privacy.optimizer import DPOptimizer


def _arithmetic(function: Callable[[Any, Any], Any], *, reflected: bool = False) -> Any:
    def method(self: "PerSampleLoss", other: Any) -> "PerSampleLoss":
        other = other.loss_per_sample if isinstance(other, PerSampleLoss) else other
        operands = (other, self.loss_per_sample) if reflected else (self.loss_per_sample, other)
        return PerSampleLoss(function(*operands), self._optimizer, self.loss_reduction)

    return method


class PerSampleLoss:
    """Reads like the scalar loss, and clips on `backward()`."""

    def __init__(self, losses: Tensor, optimizer: DPOptimizer, loss_reduction: str) -> None:
        self.loss_per_sample, self.loss_reduction = losses, loss_reduction
        self._optimizer = optimizer

    def backward(self) -> None:
        ledger = self._optimizer.__fastdp_step__.ledger
        if ledger is not None and not ledger.has_rows:
            # Opacus's ghost mode does so too, and scripts for it may never call zero_grad().
            self._optimizer.zero_grad()
        losses = self.loss_per_sample
        for samples in {call.batch.samples or 0 for call in calls_behind(losses)}:
            # A time-major input has another first axis, so the loader has a say too.
            is_folded = 0 < samples < len(losses) and len(losses) % samples == 0
            if is_folded and ledger is not None and ledger.most_rows < len(losses):
                raise FastDPError(
                    f"The criterion gave {len(losses)} losses, more than the batch has samples. If "
                    "it is given tokens that are folded to [B·T, ...], call it with shape=(B, T)."
                )
        self._optimizer.clipper.backward(losses)

    def detach(self) -> Tensor:
        losses = self.loss_per_sample.detach()
        return losses.mean() if self.loss_reduction == "mean" else losses.sum()

    def item(self) -> float:
        return self.detach().item()

    __float__ = item
    __add__ = __radd__ = _arithmetic(operator.add)
    __mul__ = __rmul__ = _arithmetic(operator.mul)
    __sub__, __rsub__ = _arithmetic(operator.sub), _arithmetic(operator.sub, reflected=True)
    __truediv__ = _arithmetic(operator.truediv)

    def __neg__(self) -> "PerSampleLoss":
        return self * -1

    def __format__(self, format_spec: str) -> str:
        return format(self.item(), format_spec)

    def __repr__(self) -> str:
        return f"PerSampleLoss({self.item():.4f})"


def check_criterion(criterion: Any, loss_reduction: str) -> None:
    if not callable(criterion):
        raise TypeError(f"criterion must be callable, not {type(criterion).__name__}")
    if (found := getattr(criterion, "reduction", loss_reduction)) != loss_reduction:
        raise ValueError(
            f"The criterion's reduction is {found!r}, but loss_reduction is {loss_reduction!r}"
        )


class PerSampleCriterion:
    def __init__(self, criterion: Any, optimizer: DPOptimizer, loss_reduction: str) -> None:
        self.criterion, self.loss_reduction, self._optimizer = criterion, loss_reduction, optimizer

    def __call__(
        self, *args: Any, shape: Sequence[int] | None = None, **kwargs: Any
    ) -> PerSampleLoss:
        """`shape` is `(B, T, ...)` where the criterion is given tokens folded to `[B·T, ...]`."""
        losses = self._unreduced(*args, **kwargs)
        if not losses.dim():
            raise FastDPError(
                f"The criterion {type(self.criterion).__name__} gave a scalar. It must give one "
                "loss per sample when its `reduction` attribute is 'none'."
            )
        if shape is not None and losses.shape[0] == shape[0] * shape[1]:
            losses = losses.unflatten(0, (shape[0], shape[1]))
        if losses.dim() > 1:
            terms = losses.flatten(1)
            losses = terms.sum(1)
            if self.loss_reduction == "mean":
                target = kwargs.get("target", args[1] if len(args) > 1 else None)
                losses = losses / self._valid_terms(terms, target)
        return PerSampleLoss(losses, self._optimizer, self.loss_reduction)

    def _unreduced(self, *args: Any, **kwargs: Any) -> Tensor:
        if not hasattr(self.criterion, "__dict__"):
            return self.criterion(*args, **kwargs)
        self.criterion.reduction = "none"
        try:
            return self.criterion(*args, **kwargs)
        finally:
            self.criterion.reduction = self.loss_reduction

    def _valid_terms(self, terms: Tensor, target: Any) -> Tensor | int:
        """The number of terms that count in each sample's own mean."""
        ignored = getattr(self.criterion, "ignore_index", None)
        if ignored is None or not isinstance(target, Tensor) or target.is_floating_point():
            return terms.shape[1]
        return (target.reshape(terms.shape) != ignored).sum(1).clamp(min=1)
