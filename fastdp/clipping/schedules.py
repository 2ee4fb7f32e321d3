"""The orders in which passes take norms and add clipped sums. Each returns the norms `[B]`."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from fastdp.clipping import batching, passes
from fastdp.clipping.batching import Squares
from fastdp.clipping.bounds import PER_LAYER, WHOLE, ClipFunction, Group
from fastdp.clipping.passes import Proven
from fastdp.clipping.phases import NORMS, SUMS
from fastdp.clipping.records import Record
from fastdp.clipping.slots import Slot, Slots
from fastdp.clipping.sums import GradientSums
from fastdp.errors import FastDPError
from fastdp.kernels.numerics import wide


class Measured(NamedTuple):
    """The norms of one backward call."""

    norms: Tensor
    squares: Squares  # Times the square of the loss scale.
    keep: Tensor | None
    bound: float


class Job(NamedTuple):
    """One backward call of a clipper."""

    proven: Proven
    clip: ClipFunction
    slots: Slots
    sums: GradientSums
    keep: Tensor | None
    # Is called before anything is written, and may refuse.
    announce: Callable[[], None]
    # The schedule leaves each parameter's squared norms here.
    squares: Squares

    def measure(self, records: dict[Slot, Record]) -> list[Tensor]:
        found = batching.squared_norms(records, self.proven.phases)
        self.squares.extend(found)
        return [part for _, part in found]

    def factors(self, parts: list[Tensor], group: Group = WHOLE) -> tuple[Tensor, Tensor]:
        root, samples = self.proven.objective.root, self.proven.objective.samples
        parts = parts or [root.new_zeros(1, samples, dtype=wide(root.dtype))]
        with self.proven.phases.span(NORMS):
            squares = torch.vstack(
                [part if part.device == root.device else part.to(root.device) for part in parts]
            )
            factors, norms = self.clip.factors(squares, group)
            if self.keep is not None:
                factors = torch.where(self.keep.to(factors.device), factors, 0)
        return factors, norms

    def groups(self) -> dict[Group, list[Slot]]:
        """The parameters that the losses reach, by the group that they are clipped with."""
        reached = self.proven.objective.reached.values()
        if self.clip.kind != PER_LAYER:
            return {WHOLE: list(reached)}
        group_of, found = self.clip.groups(self.slots), dict[Group, list[Slot]]()
        for slot in reached:
            if slot not in group_of:
                raise FastDPError(f"Parameter {slot.name!r} was frozen after the forward pass.")
            found.setdefault(group_of[slot], []).append(slot)
        return found


def _total(job: Job, norms: list[Tensor]) -> Tensor:
    if len(norms) == 1:
        return norms[0]
    return torch.stack(norms).square().sum(0).sqrt() if norms else job.factors([])[1]


def one_pass(job: Job) -> Tensor:
    if job.clip.kind == PER_LAYER:
        return GroupPass(job).run()
    records = passes.RecordPass(job.proven).run()
    with torch._C._AutoDispatchBelowAutograd():
        factors, norms = job.factors(job.measure(records))
        job.announce()
        with job.sums.writing(job.slots), job.proven.phases.span(SUMS):
            job.sums.add(records, factors)
    return norms


def two_pass(job: Job) -> Tensor:
    groups, squares = job.groups(), passes.NormPass(job.proven).run()
    job.squares.extend(([slot], part) for slot, part in squares.items())
    found = {
        group: job.factors([squares[slot] for slot in slots if slot in squares], group)
        for group, slots in groups.items()
    }
    norms = _total(job, [norms for _, norms in found.values()])
    factors: dict[Slot, Tensor] = {}
    for group, slots in groups.items():
        own = found[group][0]
        factors |= dict.fromkeys(slots, torch.where(norms.isfinite(), own, 0))
    job.announce()
    with job.sums.writing(job.slots):
        passes.SumPass(job.proven, job.sums, factors, squares).run()
    return norms


class GroupPass(passes.HoldingPass):
    """Clips each group as soon as autograd has been through it, so it holds one group at a time."""

    def __init__(self, job: Job) -> None:
        super().__init__(job.proven)
        self._job, self._groups = job, job.groups()
        self._group_of = {slot: group for group, slots in self._groups.items() for slot in slots}
        self._missing = {group: set(slots) for group, slots in self._groups.items()}
        self._norms: list[Tensor] = []
        self._finite: Tensor | None = None

    def arrive(self, parameter_id: int, grad: Tensor | None) -> None:
        super().arrive(parameter_id, grad)
        if not self._chains.is_pulling(parameter_id):
            slot = self.objective.reached[parameter_id]
            group = self._group_of[slot]
            self._missing[group].discard(slot)
            if not self._missing[group]:
                self._clip(group)

    def _clip(self, group: Group) -> None:
        records = self.records_of(self._groups.pop(group))
        if not records:
            return
        with torch._C._AutoDispatchBelowAutograd(), self.proven.phases.span(SUMS):
            factors, norms = self._job.factors(self._job.measure(records), group)
            self._norms.append(norms)
            # What it has added to earlier groups stays, within their bounds.
            finite = norms.isfinite()
            self._finite = finite if self._finite is None else self._finite & finite
            self._job.sums.add(records, torch.where(self._finite, factors, 0))

    def run(self) -> Tensor:
        self._job.announce()
        with self._job.sums.writing(self._job.slots):
            self._backward()
            for group in list(self._groups):
                self._clip(group)
        return _total(self._job, self._norms)
