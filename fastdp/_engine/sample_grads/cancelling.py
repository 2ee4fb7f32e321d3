"""Samples whose rows cancel, as those of a preference pair do, are clipped exactly.

Their gradients are formed, and norm and sum are both taken of those values, as on the keep route.
So they need no margin, which would make a sample's contribution depend on the batch's route.
"""

from abc import abstractmethod

from torch import Tensor

from fastdp._engine.sample_grads.base import KeptGrad, SampleGrad
from fastdp._engine.sample_grads.routes import STREAM
from fastdp.kernels import numerics
from fastdp.ops.formed import resolved


class FactoredGrad(SampleGrad):
    """A sample grad whose norms and sums round differently, unless its gradients are formed."""

    @property
    def can_cancel(self) -> bool:
        """False if a sample has a single row, whose marked norm is good as it is."""
        return True

    @abstractmethod
    def marked_norms(self) -> Tensor:
        """‖gᵢ‖² `[B]`, as `numerics.marked` returns it."""

    @abstractmethod
    def formed(self, factors: Tensor, out: Tensor | None = None) -> Tensor:
        """Forms gᵢ where the factor is not zero. Returns ‖gᵢ‖², or else adds Σ cᵢgᵢ to `out`."""

    def measured(self) -> tuple[Tensor, SampleGrad]:
        marked = self.marked_norms()
        if not self.can_cancel:
            return marked.abs(), self
        squares, is_marked = resolved(marked, self.formed)
        if is_marked is None:
            return squares, self
        return squares, SplitGrad(self, is_marked, marked)


class SplitGrad(SampleGrad):
    """Adds up the marked samples from their formed gradients, and the others as usual."""

    def __init__(
        self, whole: FactoredGrad, is_marked: Tensor, marked: Tensor | None = None
    ) -> None:
        super().__init__(*whole.tensors, settings=whole.settings)
        self.whole, self.is_marked, self.route, self._marked = whole, is_marked, whole.route, marked
        self.shares_launches = whole.shares_launches

    def split(self, factors: Tensor) -> tuple[Tensor, Tensor]:
        """The factors of the samples that are not marked, and of those that are."""
        marked = factors * (self.is_marked if factors.dim() == 1 else self.is_marked[:, None])
        return factors - marked, marked

    def kept(self) -> KeptGrad:
        return self.whole.kept()

    def measured(self) -> tuple[Tensor, SampleGrad]:
        return self.whole.measured()

    def cancelled(self) -> Tensor | None:
        if self._marked is None:
            return None
        slack = numerics.STREAM_SLACK if self.route == STREAM else 1
        return (self._marked * (-numerics.CANCELLATION * slack)).clamp(min=0)

    def clipped_sum(self, factors: Tensor) -> Tensor:
        usual, marked = self.split(factors)
        total = self.whole.clipped_sum(usual)
        self.whole.formed(marked, total)
        return total

    def accumulate(self, out: Tensor, factors: Tensor) -> None:
        usual, marked = self.split(factors)
        self.whole.accumulate(out, usual)
        self.whole.formed(marked, out)
