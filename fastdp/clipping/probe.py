"""Proves that row i of every site belongs to sample i, and to no other.

The gradient of a row is exactly zero unless a loss that depends on it is switched on. Each sample
is switched on in its own half of m passes. No such half contains another, so for any two samples
some pass has the one on and the other off, and a row that answers while its sample is off belongs
to another one. About log₂B + 3 passes decide all pairs.
"""

import itertools
import math
from typing import NamedTuple

import torch
from torch import Tensor

from fastdp.clipping.objective import Objective, outside_the_model
from fastdp.clipping.passes import Pass
from fastdp.clipping.records import Record
from fastdp.clipping.slots import Slot
from fastdp.errors import FastDPError

# About this many entries of each site's gradient are compared between passes.
_EXCERPT = 256
# Far above the rounding of kernels that are not deterministic, far below a new dropout mask.
_REPEAT_TOLERANCE = 0.1


def halves(samples: int) -> Tensor:
    """Which samples are on in each pass: bool `[m, B]`."""
    passes = next(m for m in itertools.count(2) if math.comb(m, m // 2) >= samples)
    choices = itertools.islice(itertools.combinations(range(passes), passes // 2), samples)
    switched_on = torch.tensor(list(choices), device="cpu")
    masks = torch.zeros(samples, passes, dtype=torch.bool, device="cpu")
    return masks.scatter_(1, switched_on, True).T


class _Answer(NamedTuple):
    slot: Slot
    rows: Tensor  # Bool [B]: which rows have a gradient.
    excerpt: Tensor  # [B, n]: some entries of each.


class ProbePass(Pass):
    def __init__(self, objective: Objective) -> None:
        super().__init__(objective)
        self._answers: list[_Answer] = []

    def take(self, slot: Slot, record: Record, output_grads: Tensor) -> None:
        # A sample that holds NaN answers with NaN even when it is off, which shows nothing.
        rows = output_grads.nan_to_num(0, 0, 0).flatten(1)
        excerpt = rows[:, :: rows.numel() // _EXCERPT | 1].to("cpu", copy=True)
        self._answers.append(_Answer(slot, rows.any(1).cpu(), excerpt))

    def _mixes(self, only: Tensor) -> bool:
        return any(answer.rows[~only].any() for answer in self._answers)

    def run(self, only: Tensor | None = None) -> list[_Answer]:
        self.objective.backward(self.receive, only=only)
        if only is not None:
            for leaf, grad in self.objective.input_grads:
                if grad[~only].nan_to_num(0, 0, 0).any() and not self._mixes(only):
                    raise outside_the_model(leaf)
        return sorted(self._answers, key=lambda answer: id(answer.slot))


class Prover:
    """Remembers what has been proven, and probes when a batch goes beyond that."""

    def __init__(self) -> None:
        self._links: set[tuple[object, object]] = set()
        self._largest_batch = 0
        # Sites that had no gradient to show, and zero weights that let none through.
        self._silent: set[Slot] = set()
        self._blocking: set[Slot] = set()

    def covers(self, objective: Objective) -> bool:
        """Whether a graph like this one has been probed."""
        return objective.survey.links <= self._links

    def prove(self, objective: Objective) -> None:
        if objective.samples < 2:
            return
        # A small batch can hide mixing that a much larger one shows.
        known = self.covers(objective) and objective.samples <= 2 * self._largest_batch
        if known and not self._has_woken(objective):
            return
        self._probe(objective)
        self._links |= objective.survey.links
        self._largest_batch = max(self._largest_batch, objective.samples)

    def _has_woken(self, objective: Objective) -> bool:
        if not (self._silent or self._blocking):
            return False
        present = set(objective.reached.values())
        if any(slot.parameter.any() for slot in self._blocking & present):
            return True
        if not self._silent & present:
            return False
        answers = ProbePass(objective).run()
        return any(answer.slot in self._silent and answer.rows.any() for answer in answers)

    def _probe(self, objective: Objective) -> None:
        masks = halves(objective.samples)
        passes = [ProbePass(objective).run(only) for only in masks]
        reached, silent = set(), set()
        for answers in reversed(list(zip(*passes, strict=True))):
            slot, rows = answers[0].slot, torch.stack([answer.rows for answer in answers])
            if (rows & ~masks).any():
                raise FastDPError(
                    f"At the layer of parameter {slot.name!r}, a sample's rows have a gradient "
                    "from another sample's loss. Either the model or the loss mixes samples (batch "
                    "statistics, a contrastive loss, mixup, a table shared by the batch), or the "
                    "rows are not batch-first (time-major or reordered). Each loss must depend on "
                    "its own sample alone, and each layer's input must be [B, ...]."
                )
            _check_repeats(slot, torch.stack([answer.excerpt for answer in answers]), masks)
            if rows.any(0).sum() < 2:
                silent.add(slot)
            slot.shared |= slot in reached
            reached.add(slot)
        blocking = {slot for slot in reached if slot.is_weight and not slot.parameter.any()}
        self._silent = self._silent - reached | silent
        self._blocking = self._blocking - reached | blocking


def _check_repeats(slot: Slot, excerpts: Tensor, masks: Tensor) -> None:
    """A backward that changes from pass to pass is spoilt by the probe, or was never exact."""
    excerpts = excerpts.double()
    mean = excerpts.sum(0) / masks.sum(0)[:, None]
    if ((excerpts - mean) * masks[..., None]).norm() > _REPEAT_TOLERANCE * excerpts.norm():
        raise FastDPError(
            f"The gradient at the layer of parameter {slot.name!r} differs from one backward pass "
            "to the next, as with dropout under checkpoint(preserve_rng_state=False), or an "
            "autograd.Function that overwrites what it saved. Make its backward repeatable."
        )
