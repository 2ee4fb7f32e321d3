"""Counts the samples of a clipped sum that are within the bound, for adaptive clipping."""

from collections.abc import Callable

import torch
from torch import Tensor

from fastdp._engine.clipped_sum import ClippedSum
from fastdp._engine.hooks import weakly
from fastdp._engine.parameters import GradStamp


def _first_element(grad: Tensor) -> Tensor:
    """A view, through which a write leaves the version of `grad` alone."""
    return grad.data.as_strided((), ())


class UnclippedCount:
    """Adds +½ for each sample in the sum that is within `bound()`, and −½ for each other one.

    So its sensitivity is ½. It starts again whenever the sum has been cleared, and so covers just
    the samples that the sum does.
    """

    def __init__(self, clipped: ClippedSum, bound: Callable[[], float]) -> None:
        self._slots, self._bound = clipped.slots, bound
        self._total: Tensor | None = None
        self._stamp: GradStamp | None = None
        clipped.hooks.before_writing.register(weakly(self._follow_sum))
        clipped.hooks.after_writing.register(weakly(self._add))

    def take(self, device: torch.device) -> Tensor:
        """Returns the count as `[1]`, and starts again."""
        self._follow_sum()
        total, self._total = self._total, None
        return torch.zeros(1, device=device) if total is None else total.to(device).view(1)

    def _some_grad(self) -> Tensor | None:
        grads = (slot.stored.grad for slot in self._slots)
        return next((grad for grad in grads if grad is not None and grad.numel()), None)

    def _follow_sum(self, samples: int = 0) -> None:
        """Drops the count if the sum has been cleared. It does not wait for the device."""
        grad = self._some_grad()
        if grad is None or self._stamp is None or not self._stamp.matches(grad):
            self._total = None
        elif self._total is not None and not grad.is_sparse:
            # CUDA's foreach and fused optimizers clear gradients without advancing their versions.
            first = _first_element(grad)
            cleared = (first == 0) & ~first.signbit()
            self._total = torch.where(cleared.to(self._total.device), 0, self._total)

    def _add(self, norms: Tensor, sample_mask: Tensor | None) -> None:
        votes = (norms <= self._bound()).float() - 0.5
        count = (votes if sample_mask is None else votes * sample_mask.to(votes.device)).sum()
        self._total = count if self._total is None else self._total + count
        grad = self._some_grad()
        self._stamp = None if grad is None else GradStamp(grad)
        if grad is not None and not grad.is_sparse:
            # Clearing writes +0, so a sum that is zero there by itself is told apart as −0.
            first = _first_element(grad)
            first.masked_fill_(first == 0, -0.0)
