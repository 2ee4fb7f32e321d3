"""`fastdp.gradient_stats`: the norms of the last backward, and of the sums before the step."""

import dataclasses
from collections.abc import Iterable
from typing import Any

from torch import Tensor

from fastdp.clipper import Clipper
from fastdp.clipping.records import Record
from fastdp.clipping.slots import Slot
from fastdp.diagnostics.columns import counted, paragraph
from fastdp.diagnostics.handles import clipper_of, clips
from fastdp.diagnostics.magnitudes import norm
from fastdp.diagnostics.sample_norms import NOT_PRIVATE, last_measured, sample_norms
from fastdp.errors import FastDPError
from fastdp.kernels.numerics import wide


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class GradientStats:
    """None of it is private. Padding has rows in the tensors, and is left out of the counts.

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


def _is_cleared(slot: Slot) -> bool:
    return slot.parameter.grad is None or not slot.parameter.grad.to_dense().any()


class _UnclippedSums:
    """Grows with `.grad`, and starts again when that has been cleared."""

    def __init__(self, clipper: Clipper) -> None:
        self._scale = clipper._clip_function.scale
        self._sums: dict[Slot, Tensor] = {}
        self._begun_before = {slot for slot in clipper._slots if not _is_cleared(slot)}
        self._has_run = False

    def before_backward(self, samples: int) -> None:
        self._sums = {slot: total for slot, total in self._sums.items() if not _is_cleared(slot)}
        self._begun_before = {slot for slot in self._begun_before if not _is_cleared(slot)}
        self._has_run = True

    def __call__(self, records: dict[Slot, Record], factors: Tensor) -> None:
        for slot, record in records.items():
            like = slot.parameter
            whole = (factors != 0).to(like.device, wide(like.dtype)) / self._scale
            if slot in self._sums:
                record.accumulate(self._sums[slot], whole)
            else:
                self._sums[slot] = record.clipped_sum(whole)

    def norm(self) -> float | None:
        known = self._has_run and not self._begun_before
        return _total_norm(self._sums.values()) if known else None


def track_unclipped_norm(clipper: Any, enabled: bool = True) -> None:
    """From now on `gradient_stats` has `unclipped_grad_norm`.

    That takes a second sum, with the time and memory of the first.
    """
    found = clipper_of(clipper)
    if enabled and found._sharding is not None:
        raise FastDPError("Under FSDP2 no rank holds a whole sum, so its norm cannot be tracked.")
    tap = found._sums.tap
    if isinstance(tap, _UnclippedSums) and not enabled:
        found._observers.remove(tap.before_backward)
        found._sums.tap = None
    # A monitor's `.grad` is unclipped as it is.
    elif tap is None and enabled and clips(found):
        found._sums.tap = tap = _UnclippedSums(found)
        found._observers.append(tap.before_backward)


def gradient_stats(clipper: Any) -> GradientStats:
    """Call it after a backward and before the step. It waits for the device.

    Args:
        clipper: A `Clipper` or what holds one, as for `fastdp.profile`.
    """
    found = clipper_of(clipper)
    measured, tap = last_measured(found), found._sums.tap
    each = sample_norms(found, measured)
    finite, non_finite = int(each.finite.sum()), int(each.non_finite.sum())
    clipped = int((each.least_bounds[each.finite] > measured.bound).sum())
    grad_norm = None if found._sharding else _total_norm(slot.grad for slot in found._slots)
    unclipped = tap.norm() if isinstance(tap, _UnclippedSums) else None
    return GradientStats(
        norms=each.norms,
        parameter_norms={slot.name: squares.sqrt() for slot, squares in each.squares.items()},
        samples=finite + non_finite,
        non_finite=non_finite,
        clipped_fraction=clipped / max(finite, 1),
        grad_norm=grad_norm,
        unclipped_grad_norm=unclipped if clips(found) else grad_norm,
    )
