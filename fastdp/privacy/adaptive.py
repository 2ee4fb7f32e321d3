"""A bound that follows a private quantile of the norms (Andrew et al., NeurIPS 2021)."""

import dataclasses
import math
import weakref

import torch
from torch import Tensor

from fastdp.clipper import Clipper
from fastdp.errors import FastDPError
from fastdp.ops.checks import positive


@dataclasses.dataclass(frozen=True)
class AdaptiveBound:
    """After each step, C is multiplied by exp(−learning_rate·(unclipped fraction − quantile)).

    The fraction comes from a noisy count. The gradients get more noise in return, so that the
    two together cost what the optimizer's `noise_multiplier` says.

    Args:
        quantile: The fraction of samples to leave unclipped.
        learning_rate: How fast C moves.
        count_noise: The standard deviation of the count's noise. It must exceed half the noise
            multiplier. By default it is a twentieth of the expected batch size, or the noise
            multiplier if that is more.
        smallest: The least that C may become.
        largest: The most that C may become.
    """

    quantile: float = 0.5
    learning_rate: float = 0.2
    count_noise: float | None = None
    smallest: float = 1e-6
    largest: float = 1e6

    def __post_init__(self) -> None:
        if positive("quantile", self.quantile, or_zero=True) > 1:
            raise ValueError(f"quantile must lie between 0 and 1, not {self.quantile}")
        positive("learning_rate", self.learning_rate)
        if self.count_noise is not None:
            positive("count_noise", self.count_noise)
        if positive("smallest", self.smallest) >= positive("largest", self.largest):
            raise ValueError("smallest must be less than largest")

    def split(self, noise_multiplier: float, expected_batch_size: float) -> tuple[float, float]:
        """The multiplier for the gradients, and the standard deviation for the count."""
        count_noise = self.count_noise or max(expected_batch_size / 20, noise_multiplier)
        if noise_multiplier >= 2 * count_noise:
            raise FastDPError(
                f"A count_noise of {count_noise:g} alone costs more than a noise multiplier of "
                f"{noise_multiplier:g} allows. Make it more than half of that."
            )
        # One sample moves the centred count by ½: σ⁻² = σ_gradients⁻² + (2·count_noise)⁻².
        spare = 1 - (noise_multiplier / (2 * count_noise)) ** 2
        return noise_multiplier / math.sqrt(spare), count_noise

    def next_bound(self, bound: float, unclipped_fraction: float) -> float:
        exponent = -self.learning_rate * (unclipped_fraction - self.quantile)
        return min(max(bound * math.exp(min(exponent, 700)), self.smallest), self.largest)


def _first_element(grad: Tensor) -> Tensor:
    """A view, through which a write leaves the version of `grad` alone."""
    return grad.data.as_strided((), ())


class UnclippedCount:
    """Σ ±½ over the samples that are in the sums: plus for each one within the bound.

    It forgets its samples if the sums are cleared, so that no batch is counted beside another.
    """

    def __init__(self, clipper: Clipper) -> None:
        self._clipper = clipper
        self._total: Tensor | None = None
        self._witness: tuple[weakref.ref[Tensor], int] | None = None

    def _some_sum(self) -> Tensor | None:
        grads = (slot.stored.grad for slot in self._clipper._slots)
        return next((grad for grad in grads if grad is not None and grad.numel()), None)

    def check(self) -> None:
        grad, witness = self._some_sum(), self._witness
        if (
            grad is None
            or witness is None
            or witness[0]() is not grad
            or witness[1] != grad._version
        ):
            self._total = None
        elif self._total is not None and not grad.is_sparse:
            # CUDA's foreach and fused optimizers clear gradients without advancing their versions.
            first = _first_element(grad)
            cleared = (first == 0) & ~first.signbit()
            self._total = torch.where(cleared.to(self._total.device), 0, self._total)

    def add(self, norms: Tensor, keep: Tensor | None) -> None:
        votes = (norms <= self._clipper.max_grad_norm).float() - 0.5
        count = (votes if keep is None else votes * keep.to(votes.device)).sum()
        self._total = count if self._total is None else self._total + count
        grad = self._some_sum()
        self._witness = None if grad is None else (weakref.ref(grad), grad._version)
        if grad is not None and not grad.is_sparse:
            # Clearing writes +0, so a sum that is zero there by itself is told apart as −0.
            first = _first_element(grad)
            first.masked_fill_(first == 0, -0.0)

    def take(self, device: torch.device) -> Tensor:
        """The count as `[1]`, which starts anew."""
        self.check()
        total, self._total = self._total, None
        return torch.zeros(1, device=device) if total is None else total.to(device).view(1)
