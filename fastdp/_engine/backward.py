"""A backward call that has passed every check, and what can be done with it."""

import math
from collections.abc import Callable, Collection
from typing import NamedTuple

import torch
from torch import Tensor

from fastdp._engine.clip_functions import ClipFunction
from fastdp._engine.clipped_sum import ClippedSum
from fastdp._engine.non_finite import CompleteSinglePass, GradientPass, ShowingNormPass
from fastdp._engine.parameters import Slot
from fastdp._engine.phases import SUMS
from fastdp._engine.rows.assignment import AssignedRows
from fastdp._engine.sample_grads.base import KeptGrad, SampleGrad
from fastdp._engine.sample_grads.list_ops import Squares
from fastdp._engine.schedules import Clipping
from fastdp._engine.units import PartOfUnit
from fastdp._torch_compat.runtime import below_autograd
from fastdp.kernels.numerics import wide


class Measured(NamedTuple):
    """The norms of one backward call."""

    norms: Tensor
    squares: Squares  # By parameter, and times the square of the loss scale.
    sample_mask: Tensor | None
    bound: float


class PreparedBackward:
    """The losses of one batch, with every site's rows assigned to their samples.

    `clip` and `add_unclipped` write to `.grad` and free the graph. The others do neither.
    """

    def __init__(
        self,
        rows: AssignedRows,
        clip_function: ClipFunction,
        clipped: ClippedSum,
        sample_mask: Tensor | None,
        part: PartOfUnit | None = None,
    ) -> None:
        self.samples, self._part = rows.objective.samples, part
        self._rows, self._clip_function, self._sum = rows, clip_function, clipped
        self._sample_mask = sample_mask
        self._clipping = Clipping(rows, clip_function, clipped, sample_mask, [])

    def clip(self, schedule: Callable[[Clipping], Tensor]) -> Measured:
        """Adds the clipped gradients to the sum."""
        if self._part is None:
            norms, mask = schedule(self._clipping), self._sample_mask
        else:
            norms, mask = self._add_part_of_unit(self._part), None
        self._finish_writing()
        self._sum.hooks.after_writing(norms, mask)
        return Measured(norms, self._clipping.squares, mask, self._clip_function.bound)

    def _add_part_of_unit(self, part: PartOfUnit) -> Tensor:
        """Adds to the unit's own gradient. Only its last part clips that, and has a norm."""
        objective, held = self._rows.objective, part.held
        grads = GradientPass(self._rows, self._sum.phases, set(objective.reached.values()), 1).run()
        self._sum.begin_batch(objective.records)
        with below_autograd(), self._sum.writing():
            while grads:
                slot, grad = grads.popitem()  # Any second sample is padding.
                held[slot] = held[slot].add_(grad[:1]) if slot in held else grad[:1].contiguous()
            if not (part.is_last and held):
                return objective.root.new_zeros(0, dtype=wide(objective.root.dtype))
            whole: dict[Slot, SampleGrad] = {slot: KeptGrad(held.pop(slot)) for slot in list(held)}
            clipping = self._clipping._replace(sample_mask=None)
            squares = clipping.measure_each(whole)
            factors, norms = clipping.factors_by_slot(squares, clipping.groups(whole))
            self._sum.add(whole, factors)
        return norms

    def add_unclipped(self, *, average: bool) -> Measured:
        """Adds the ordinary gradient of the mean or the sum of the losses, and takes the norms."""
        clipping, objective = self._clipping, self._rows.objective
        sample_grads = CompleteSinglePass(self._rows, self._sum.phases).run()
        # The pass has found each sample's own gradient, which is this many times its share.
        objective.seed = max(self.samples, 1) if average else 1
        with below_autograd():
            norms = clipping.factors(clipping.measure(sample_grads))[1]
            with self._sum.writing(), self._sum.phases.span(SUMS):
                self._sum.add(sample_grads, torch.full_like(norms, 1 / objective.seed))
        self._finish_writing()
        return Measured(norms, clipping.squares, None, math.inf)

    def norms(self) -> Measured:
        """Takes the norms alone."""
        squares = ShowingNormPass(self._rows, self._sum.phases).run()
        norms = self._clipping.factors(list(squares.values()))[1]
        by_slot = [([slot], part) for slot, part in squares.items()]
        return Measured(norms, by_slot, self._sample_mask, self._clip_function.bound)

    def sample_grads(self, slots: Collection[Slot]) -> dict[Slot, Tensor]:
        """The unclipped gradients `[B, *shape]` of those of `slots` that the losses reach."""
        return GradientPass(self._rows, self._sum.phases, slots, self._clip_function.scale).run()

    def _finish_writing(self) -> None:
        self._sum.fill_with_zeros(self._rows.objective.reached.values())
        self._rows.objective.write_input_grads()
