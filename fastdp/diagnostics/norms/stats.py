"""`fastdp.gradient_stats`: the norms of the last backward, and of the sums before the step."""

import dataclasses
from collections.abc import Iterable
from typing import Any

from torch import Tensor

from fastdp._clipper_core import ClipperCore
from fastdp._engine.parameters import Slot
from fastdp._engine.sample_grads.base import SampleGrad
from fastdp._engine.sample_grads.list_ops import Factors, factors_of
from fastdp._text import counted, paragraph
from fastdp.diagnostics.handles import core_of
from fastdp.diagnostics.magnitudes import norm
from fastdp.diagnostics.norms.sample_norms import NOT_PRIVATE, last_measured, sample_norms
from fastdp.errors import FastDPError
from fastdp.kernels.numerics import wide


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class GradientStats:
    """What `gradient_stats` returns. None of it is private.

    Padding has rows in the tensors, and is left out of the counts.

    Attributes:
        norms: ‖gᵢ‖ `[B]` before clipping.
        parameter_norms: The same for each trainable parameter, by name.
        samples: How many samples the last backward had.
        non_finite: How many of them had a norm that is not finite.
        clipped_fraction: Of the others, those above the bound, or above any group's bound.
        grad_norm: The norm of all `.grad` now: until the step, that of the clipped sum.
        unclipped_grad_norm: The norm of that sum without clipping, after `track_unclipped_norm`.
    """

    norms: Tensor
    parameter_norms: dict[str, Tensor]
    samples: int
    non_finite: int
    clipped_fraction: float
    grad_norm: float | None
    unclipped_grad_norm: float | None

    def __repr__(self) -> str:
        before = self.unclipped_grad_norm
        return paragraph(
            f"{counted(self.samples, 'sample')}, {self.clipped_fraction:.1%} clipped, "
            f"{self.non_finite:,} not finite"
            + ("" if self.grad_norm is None else f". The norm of .grad is {self.grad_norm:.4g}")
            + ("" if before is None else f", and {before:.4g} without clipping")
            + f". {NOT_PRIVATE}"
        )


def _total_norm(tensors: Iterable[Tensor | None]) -> float:
    return norm(tensor.detach().to_dense() for tensor in tensors if tensor is not None)


class _UnclippedSums:
    """Sums the gradients without clipping, beside `.grad`. It restarts when that is cleared."""

    def __init__(self, core: ClipperCore) -> None:
        self._scale = core.clip_function.scale
        self._sums: dict[Slot, Tensor] = {}
        self._begun_before = {slot for slot in core.slots if not slot.is_cleared()}
        self._has_run = False
        hooks = core.sum.hooks
        self.handles = (
            hooks.before_writing.register(self.before_backward),
            hooks.adding.register(self),
        )

    @classmethod
    def of(cls, core: ClipperCore) -> "_UnclippedSums | None":
        return next((hook for hook in core.sum.hooks.adding if isinstance(hook, cls)), None)

    def before_backward(self, samples: int) -> None:
        self._sums = {slot: total for slot, total in self._sums.items() if not slot.is_cleared()}
        self._begun_before = {slot for slot in self._begun_before if not slot.is_cleared()}
        self._has_run = True

    def __call__(self, sample_grads: dict[Slot, SampleGrad], factors: Factors) -> None:
        for slot, sample_grad in sample_grads.items():
            like = slot.parameter
            whole = (factors_of(factors, slot) != 0).to(like.device, wide(like.dtype)) / self._scale
            if slot in self._sums:
                sample_grad.accumulate(self._sums[slot], whole)
            else:
                self._sums[slot] = sample_grad.clipped_sum(whole)

    def norm(self) -> float | None:
        known = self._has_run and not self._begun_before
        return _total_norm(self._sums.values()) if known else None


def track_unclipped_norm(clipper: Any, enabled: bool = True) -> None:
    """Has `gradient_stats` report `unclipped_grad_norm` from now on, which is not private.

    That takes a second sum, with the time and memory of the first. `enabled=False` stops it.

    Raises:
        FastDPError: Under FSDP2, where no rank holds a whole sum.

    Example:
        >>> model = nn.Linear(2, 1, bias=False)
        >>> x = torch.tensor([[3.0, 4.0], [0.0, 0.5]])  # Each row is also its gradient.
        >>> clipper = fastdp.Clipper(model, max_grad_norm=1.0)
        >>> fastdp.track_unclipped_norm(clipper)
        >>> clipper.backward(model(x))
        >>> round(fastdp.gradient_stats(clipper).unclipped_grad_norm, 2)  # ‖[3, 4.5]‖
        5.41
    """
    core = core_of(clipper)
    if enabled and core.topology.is_sharded:
        raise FastDPError("Under FSDP2 no rank holds a whole sum, so its norm cannot be tracked.")
    tracker = _UnclippedSums.of(core)
    if tracker is not None and not enabled:
        for handle in tracker.handles:
            handle.remove()
    # A monitor's `.grad` is unclipped as it is.
    elif tracker is None and enabled and core.clips:
        _UnclippedSums(core)


def gradient_stats(clipper: Any) -> GradientStats:
    """Returns the norms of the last backward and of `.grad`, which are not private.

    Call it after a backward and before the step. It waits for the device.

    Args:
        clipper: A `Clipper` or what holds one, as for `fastdp.profile`.

    Raises:
        FastDPError: If there has been no backward yet.

    Example:
        >>> model = nn.Linear(2, 1, bias=False)
        >>> x = torch.tensor([[3.0, 4.0], [0.0, 0.5]])  # Each row is also its gradient.
        >>> clipper = fastdp.Clipper(model, max_grad_norm=1.0)
        >>> clipper.backward(model(x))
        >>> stats = fastdp.gradient_stats(clipper)
        >>> stats.norms, stats.clipped_fraction
        (tensor([5.0000, 0.5000]), 0.5)
    """
    core = core_of(clipper)
    measured, tracker = last_measured(core), _UnclippedSums.of(core)
    each = sample_norms(core, measured)
    finite, non_finite = int(each.finite.sum()), int(each.non_finite.sum())
    clipped = int((each.least_bounds[each.finite] > measured.bound).sum())
    grads = (slot.grad for slot in core.slots)
    grad_norm = None if core.topology.is_sharded else _total_norm(grads)
    unclipped = None if tracker is None else tracker.norm()
    return GradientStats(
        norms=each.norms,
        parameter_norms={slot.name: squares.sqrt() for slot, squares in each.squares.items()},
        samples=finite + non_finite,
        non_finite=non_finite,
        clipped_fraction=clipped / max(finite, 1),
        grad_norm=grad_norm,
        unclipped_grad_norm=unclipped if core.clips else grad_norm,
    )
