"""The orders in which passes take norms and add clipped sums. Each returns the norms `[B]`."""

import itertools
from collections.abc import Iterable
from operator import attrgetter
from typing import NamedTuple

import torch
from torch import Tensor

from fastdp._engine import passes
from fastdp._engine.clip_functions import PER_LAYER, WHOLE, ClipFunction, Group
from fastdp._engine.clipped_sum import ClippedSum
from fastdp._engine.parameters import Slot
from fastdp._engine.phases import NORMS, SUMS
from fastdp._engine.rows.assignment import AssignedRows
from fastdp._engine.sample_grads import list_ops
from fastdp._engine.sample_grads.base import SampleGrad
from fastdp._torch_compat.runtime import below_autograd
from fastdp.errors import FastDPError
from fastdp.kernels.numerics import wide


class Clipping(NamedTuple):
    """What a schedule works on, and the steps from sample grads to clip factors."""

    rows: AssignedRows
    function: ClipFunction
    sum: ClippedSum
    sample_mask: Tensor | None
    # The schedule leaves each parameter's squared norms here.
    squares: list_ops.Squares

    def measure(self, sample_grads: dict[Slot, SampleGrad]) -> list[Tensor]:
        """Returns their squared norms, in parts of shape `[B]` or `[N,B]`."""
        found = list_ops.squared_norms(sample_grads, self.sum.phases)
        self.squares.extend(found)
        return [part for _, part in found]

    def factors(self, parts: list[Tensor], group: Group = WHOLE) -> tuple[Tensor, Tensor]:
        """Returns the clip factors and the norms, both `[B]`, given all parts of the squares."""
        root, samples = self.rows.objective.root, self.rows.objective.samples
        parts = parts or [root.new_zeros(1, samples, dtype=wide(root.dtype))]
        with self.sum.phases.span(NORMS):
            squares = torch.vstack(
                [part if part.device == root.device else part.to(root.device) for part in parts]
            )
            factors, norms = self.function.factors(squares, group)
            return self._masked(factors), norms

    def measure_each(self, sample_grads: dict[Slot, SampleGrad]) -> dict[Slot, Tensor]:
        """Returns the squared norms `[B]` of each."""
        known, device = len(self.squares), self.rows.objective.root.device
        self.measure(sample_grads)
        return {
            slot: row
            for slots, part in self.squares[known:]
            for slot, row in zip(slots, torch.atleast_2d(part.to(device)).unbind(), strict=True)
        }

    def factors_by_group(
        self, squares: dict[Slot, Tensor], groups: dict[Group, list[Slot]]
    ) -> tuple[Tensor, Tensor]:
        """Returns the factors and the norms `[groups, B]`, in one call for each run of bounds."""
        found, samples = [], self.rows.objective.samples
        for _, run in itertools.groupby(groups, attrgetter("share")):
            alike = list(run)
            columns = [[squares[slot] for slot in groups[group]] for group in alike]
            # Each group's samples count as further samples.
            rows = list(itertools.zip_longest(*columns, fillvalue=torch.zeros_like(columns[0][0])))
            parts = torch.stack(sum(rows, ())).view(len(rows), len(alike) * samples)
            with self.sum.phases.span(NORMS):
                pair = self.function.factors(parts, alike[0])
            found.append([one.view(len(alike), samples) for one in pair])
        factors, norms = found[0] if len(found) == 1 else map(torch.cat, zip(*found, strict=True))
        return self._masked(factors), norms

    def _masked(self, factors: Tensor) -> Tensor:
        mask = self.sample_mask
        return factors if mask is None else torch.where(mask.to(factors.device), factors, 0)

    def factors_by_slot(
        self, squares: dict[Slot, Tensor], groups: dict[Group, list[Slot]]
    ) -> tuple[dict[Slot, Tensor], Tensor]:
        """Returns each parameter's factors and the norms, given the squares of all parameters."""
        found = {
            group: self.factors([squares[slot] for slot in slots if slot in squares], group)
            for group, slots in groups.items()
        }
        norms = self.over_groups([norms for _, norms in found.values()])
        factors: dict[Slot, Tensor] = {}
        for group, slots in groups.items():
            factors |= dict.fromkeys(slots, torch.where(norms.isfinite(), found[group][0], 0))
        return factors, norms

    def groups(self, slots: Iterable[Slot] | None = None) -> dict[Group, list[Slot]]:
        """Parameters by the group that they are clipped with. By default, all that are reached."""
        reached = self.rows.objective.reached.values() if slots is None else slots
        if self.function.kind != PER_LAYER:
            return {WHOLE: list(reached)}
        group_of, found = self.function.groups(self.sum.slots), dict[Group, list[Slot]]()
        for slot in reached:
            if slot not in group_of:
                raise FastDPError(
                    f"Parameter {slot.name!r} was frozen after the forward pass. Run the forward "
                    "pass again."
                )
            found.setdefault(group_of[slot], []).append(slot)
        return found

    def over_groups(self, norms: list[Tensor]) -> Tensor:
        """The norms over all parameters, from those of each group."""
        if len(norms) == 1:
            return norms[0]
        return torch.stack(norms).square().sum(0).sqrt() if norms else self.factors([])[1]


def one_pass(clipping: Clipping) -> Tensor:
    """Holds the sample grads through one backward pass, then clips them and adds them up."""
    if clipping.function.kind == PER_LAYER:
        return GroupPass(clipping).run()
    rows, clipped = clipping.rows, clipping.sum
    sample_grads = passes.SinglePass(rows, clipped.phases).run()
    with below_autograd():
        factors, norms = clipping.factors(clipping.measure(sample_grads))
        clipped.begin_batch(rows.objective.records)
        with clipped.writing(), clipped.phases.span(SUMS):
            clipped.add(sample_grads, factors)
    return norms


def two_pass(clipping: Clipping) -> Tensor:
    """Takes the norms in one backward pass and the sums in another, so it holds no sample grad."""
    rows, clipped = clipping.rows, clipping.sum
    groups, squares = clipping.groups(), passes.NormPass(rows, clipped.phases).run()
    clipping.squares.extend(([slot], part) for slot, part in squares.items())
    factors, norms = clipping.factors_by_slot(squares, groups)
    clipped.begin_batch(rows.objective.records)
    with clipped.writing():
        passes.SumPass(rows, clipped, factors, squares).run()
    return norms


class GroupPass(passes.HoldingPass):
    """Clips the groups that autograd has been through as it goes, so it holds few at a time."""

    def __init__(self, clipping: Clipping) -> None:
        super().__init__(clipping.rows, clipping.sum.phases)
        self._clipping, self._groups = clipping, clipping.groups()
        self._group_of = {slot: group for group, slots in self._groups.items() for slot in slots}
        self._missing = {group: set(slots) for group, slots in self._groups.items()}
        self._norms: list[Tensor] = []
        self._finite: Tensor | None = None

    def _catch_up(self) -> list[int]:
        arrived, complete = super()._catch_up(), []
        for slot in map(self.objective.reached.__getitem__, arrived):
            missing = self._missing[group := self._group_of[slot]]
            missing.discard(slot)
            if not missing:
                complete.append(group)
        self._clip(complete)
        return arrived

    def run(self) -> Tensor:
        self._clipping.sum.begin_batch(self.objective.records)
        with self._clipping.sum.writing():
            self._backward()
            self._clip(list(self._groups))
        if not self._norms:
            return self._clipping.over_groups([])
        return self._clipping.over_groups(list(torch.cat(self._norms)))

    def _clip(self, complete: list[Group]) -> None:
        held = {group: self.sample_grads_of(self._groups.pop(group)) for group in complete}
        groups = {group: list(own) for group, own in held.items() if own}
        sample_grads = {slot: one for own in held.values() for slot, one in own.items()}
        del held
        if not sample_grads:
            return
        clipping = self._clipping
        with below_autograd(), self.phases.span(SUMS):
            factors, norms = clipping.factors_by_group(clipping.measure_each(sample_grads), groups)
            self._norms.append(norms)
            # What a non-finite sample has added to earlier groups stays, within their bounds.
            finite = norms.isfinite()
            finite = finite if len(groups) == 1 else finite.cumprod(0, dtype=torch.uint8).bool()
            finite = finite if self._finite is None else self._finite & finite
            self._finite, rows = finite[-1], torch.where(finite, factors, 0).unbind()
            each = {
                slot: row for row, own in zip(rows, groups.values(), strict=True) for slot in own
            }
            clipping.sum.add(sample_grads, rows[0] if len(rows) == 1 else each)
