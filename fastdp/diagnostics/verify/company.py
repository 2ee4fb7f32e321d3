"""Compares records alone with the same records in the company of a longer one.

Whatever a collate function or a model takes from the whole batch, such as the width to pad to, is
a constant to autograd. No gradient shows it, and only such a comparison can.
"""

import contextlib
import copy
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastdp.diagnostics.magnitudes import norm
from fastdp.diagnostics.verify.collation import Chance, Records, widths
from fastdp.diagnostics.verify.replica import RandomState

# How often records are collated to see what is random: at first, and before a difference counts.
_FEW_REPEATS, _MANY_REPEATS = 8, 128
# A difference must show again within this many new collations.
_CONFIRMATIONS = 4

_PADDING = (
    "A record's {} changes when a longer record shares its batch, so one record can move the sum "
    "by far more than the bound. The likely cause is padding: a mean, a pooling or a last position "
    "that takes it in, or a setting that follows the batch's length, as longrope does. Mask the "
    "padding out, or pad every record to one fixed length."
)
_OTHER = (
    "A record's {} changes with the other records of its batch, so one record can move the sum by "
    "far more than the bound. The likely cause is something that the model, the loss or the "
    "collate function takes from the whole batch: a statistic, its size, or labels of shape [B] "
    "beside outputs of shape [B, 1]. Compute each record's loss from that record alone."
)


class Outcome(NamedTuple):
    """What a model makes of one batch."""

    losses: Tensor  # One for each record, or only their sum.
    grads: Sequence[Tensor]  # Of that sum. There may be none.
    tolerance: float  # The relative error that rounding may explain in a loss.


class Finding(NamedTuple):
    coupling: str | None  # Its description, if any was found.
    was_compared: bool


# It takes a batch and its number of records.
Evaluate = Callable[[Any, int], Outcome]


def gradients_of(losses: Tensor, parameters: Sequence[Tensor]) -> list[Tensor]:
    """The gradients of the losses' sum, or none if only `backward()` could give them."""
    try:
        grads = torch.autograd.grad(losses.sum(), parameters, materialize_grads=True)
    except RuntimeError:
        return []
    return [grad.to_dense() for grad in grads]


def _difference(left: Sequence[Outcome], right: Sequence[Outcome]) -> str | None:
    """Says whether the "loss" or the "gradient" differs between two ways to batch some records."""
    tolerance = max(outcome.tolerance for outcome in (*left, *right))
    ours, theirs = (
        torch.cat([outcome.losses.cpu().double().flatten() for outcome in side]).sort()[0]
        for side in (left, right)
    )
    size = float(theirs.nan_to_num(0, 0, 0).abs().sum())
    if len(ours) != len(theirs) or not left[0].losses.dim():
        ours, theirs = ours.sum(), theirs.sum()
    # A small loss is often the difference of large logits, and has their rounding.
    floor = tolerance * max(size / 2, 0.1)
    is_finite = ours.isfinite().all() and theirs.isfinite().all()
    if is_finite and not torch.allclose(ours, theirs, tolerance, floor):
        return "loss"
    if not all(outcome.grads for outcome in (*left, *right)):
        return None
    sums = [map(sum, zip(*(one.grads for one in side), strict=True)) for side in (left, right)]
    change = norm(torch.as_tensor(x - y) for x, y in zip(*sums, strict=True))
    size = sum(norm(outcome.grads) for outcome in right)
    # One ReLU that rounding switches can change a gradient by far more than it changes the loss.
    is_changed = 100 * tolerance * size + tolerance < change < math.inf
    return "gradient" if is_changed else None


class _Comparison:
    def __init__(self, records: Records, evaluate: Evaluate) -> None:
        self._records, self._evaluate, self._start = records, evaluate, RandomState()
        # The state of the generators after each run.
        self._ends: list[RandomState] = []

    def _run(self, batch: Any, rows: int) -> Outcome:
        """Each run has the same draws. The collate function's go on from where they were."""
        outside = RandomState()
        try:
            self._start.restore()
            outcome = self._evaluate(copy.deepcopy(batch), rows)
            self._ends.append(RandomState())
        finally:
            outside.restore()
        return outcome

    def _repeatable(self, batch: Any) -> Outcome | None:
        """The outcome for two records, unless the model gives another each time."""
        first = self._run(batch, 2)
        return None if _difference([first], [self._run(batch, 2)]) else first

    def _with_singles(self, batches: list[Any]) -> Finding:
        alone = [self._run(batch, 1) for batch in batches[1:]]
        if self._ends[-1] != self._start:
            return Finding(None, False)
        found = _difference([self._run(batches[0], 2)], alone)
        return Finding(found, found is None or self._repeatable(batches[0]) is not None)

    def _with_doubles(self, pair: tuple[int, int]) -> Finding:
        """Sets (a, b) and (b, a) against (a, a) and (b, b), which have the same random draws."""
        (a, b), self._ends = pair, []
        batches = [self._records.collated(rows) for rows in ((a, b), (b, a), (a, a), (b, b))]
        if (first := self._repeatable(batches[0])) is None:
            return Finding(None, False)
        outcomes = [first, *(self._run(batch, 2) for batch in batches[1:])]
        is_even = all(end == self._ends[0] for end in self._ends)
        if self._ends[0] != self._start and not first.losses.is_cpu:
            # A GPU's generator may advance equally far for draws of different shapes.
            is_even &= widths(batches[2]) == widths(batches[3])
        return Finding(_difference(outcomes[:2], outcomes[2:]), is_even)

    def of(self, pair: tuple[int, int]) -> Finding:
        found = self._once(pair, self._records.chance(pair, _FEW_REPEATS))
        if found.coupling is None:
            return found
        # A rare augmentation may have struck.
        chance = self._records.chance(pair, _MANY_REPEATS)
        for _ in range(_CONFIRMATIONS):
            if (found := self._once(pair, chance)).coupling is not None:
                break
        return found

    def _once(self, pair: tuple[int, int], chance: Chance) -> Finding:
        batches = self._records.together_and_alone(pair, chance)
        if batches is None:
            return Finding(None, False)
        found = Finding(None, False)
        # A model may raise anything for a batch that it cannot take, such as one of one record.
        with contextlib.suppress(Exception):
            found = self._with_singles(batches)
        if not found.was_compared and chance is Chance.NOTHING:
            with contextlib.suppress(Exception):
                found = self._with_doubles(pair)
        if found.coupling is None or not found.was_compared:
            return Finding(None, found.was_compared)
        is_padded = any(widths(batch) != widths(batches[0]) for batch in batches[1:])
        return Finding((_PADDING if is_padded else _OTHER).format(found.coupling), True)


def compare(records: Records, pairs: Sequence[tuple[int, int]], evaluate: Evaluate) -> Finding:
    """Looks for a record of the pairs whose loss or gradient depends on the other one."""
    comparison, was_compared = _Comparison(records, evaluate), not pairs
    for pair in pairs:
        found = comparison.of(pair)
        if found.coupling is not None:
            return found
        was_compared |= found.was_compared
    return Finding(None, was_compared)
