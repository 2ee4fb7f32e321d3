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
from fastdp._engine.sample_grads.list_ops import Squares
from fastdp._engine.schedules import Clipping
from fastdp._torch_compat.runtime import below_autograd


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
    ) -> None:
        self.samples = rows.objective.samples
        self._rows, self._clip_function, self._sum = rows, clip_function, clipped
        self._sample_mask = sample_mask
        self._clipping = Clipping(rows, clip_function, clipped, sample_mask, [])

    def clip(self, schedule: Callable[[Clipping], Tensor]) -> Measured:
        """Adds the clipped gradients to the sum."""
        norms = schedule(self._clipping)
        self._finish_writing()
        self._sum.hooks.after_writing(norms, self._sample_mask)
        return Measured(norms, self._clipping.squares, self._sample_mask, self._clip_function.bound)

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
