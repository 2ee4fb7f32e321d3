"""A sample grad holds one parameter's gradient gᵢ for every sample i, in a form that is cheap."""

import copy
from abc import abstractmethod
from collections.abc import Sequence

from torch import Tensor

from fastdp import ops
from fastdp._engine.rows.layouts import Regular
from fastdp._engine.sample_grads.routes import (
    GHOST,
    KEEP,
    SLOW,
)
from fastdp.kernels.numerics import wide


def _bytes_per_sample(tensor: Tensor) -> int:
    return tensor.nbytes // (tensor.shape[0] or 1)


# Not an `ABC`, with which each `isinstance` would be a Python call.
class SampleGrad:
    """One parameter's per-sample gradients from one site.

    It consists of `tensors`, whose first axis is the sample, and of integer `settings`. Nothing
    else could leave a compiled graph.
    """

    route = GHOST
    # Whether its tensors are a linear layer's A and G, which go to the grouped ops with others'.
    shares_launches = False

    def __init__(self, *tensors: Tensor, settings: Sequence[int] = ()) -> None:
        self.tensors = tensors
        self.settings = settings

    @property
    def bytes_per_sample(self) -> int:
        return sum(map(_bytes_per_sample, self.tensors))

    def routed(self, wanted: str | None) -> "SampleGrad":
        """Returns it on the `wanted` route if it has that one, and else on the cheapest."""
        return self

    def grouped(self, layout: Regular) -> "SampleGrad":
        """Adds up the rows of each sample, if it has one gradient for each row of the layout."""
        return self.with_tensors(
            *(layout.by_sample(tensor).flatten(1, 2) for tensor in self.tensors)
        )

    def chunk(self, samples: slice) -> "SampleGrad":
        """Returns that of only some samples."""
        return self.with_tensors(*(tensor[samples] for tensor in self.tensors))

    def with_tensors(self, *tensors: Tensor) -> "SampleGrad":
        """Returns one of the same kind and settings."""
        other = copy.copy(self)
        other.tensors = tensors
        return other

    def masked(self, mask: Tensor) -> "SampleGrad":
        """Returns every gᵢ times `mask`, element by element."""
        return KeptGrad(self.kept().tensors[0] * mask)

    def cancelled(self) -> Tensor | None:
        """Once measured: Σₜ‖Aₜ‖²‖Gₜ‖² `[B]` where rows cancel, and else zero. None if none do."""
        return None

    @abstractmethod
    def kept(self) -> "KeptGrad":
        """The same gradients, in full."""

    @abstractmethod
    def measured(self) -> tuple[Tensor, "SampleGrad"]:
        """Returns ‖gᵢ‖² `[B]`, and the same gradients in the form whose sums those norms bound."""

    @abstractmethod
    def clipped_sum(self, factors: Tensor) -> Tensor:
        """Σᵢ factors[i]·gᵢ. A sample with a factor of zero adds zero, even if it is NaN."""

    @abstractmethod
    def accumulate(self, out: Tensor, factors: Tensor) -> None:
        """Adds `clipped_sum(factors)` to `out`."""


class KeptGrad(SampleGrad):
    """gᵢ in full. Tensors: `[B, *parameter.shape]`, and the squared norms if a kernel gave them."""

    route = KEEP

    @property
    def bytes_per_sample(self) -> int:
        return _bytes_per_sample(self.tensors[0])

    def grouped(self, layout: Regular) -> SampleGrad:
        grads = self.tensors[0]
        return self.with_tensors(layout.by_sample(grads).sum(1, dtype=wide(grads.dtype)))

    def kept(self) -> "KeptGrad":
        return self

    def measured(self) -> tuple[Tensor, SampleGrad]:
        squares = self.tensors[1] if len(self.tensors) > 1 else ops.kept_norms(self.tensors)[0]
        return squares, self

    def clipped_sum(self, factors: Tensor) -> Tensor:
        return ops.kept_clipped_sums(self.tensors[:1], factors)[0]

    def accumulate(self, out: Tensor, factors: Tensor) -> None:
        ops.kept_clip_accumulate_([out], self.tensors[:1], factors)


class SlowGrad(KeptGrad):
    """Gradients that were computed in full for want of a faster rule."""

    route = SLOW
