"""Turns a proof's states into layouts. What that needs of the device, it reads all at once."""

import math
from collections.abc import Hashable, Iterable, Sequence

import torch
from torch import Tensor

from fastdp._engine.rows.layouts import SILENT, Layout, Ragged, Regular, Segments
from fastdp._engine.rows.ownership import NO_GRADIENT, Owners, Shape, State


def read_all(vectors: Sequence[Tensor]) -> list[list[int]]:
    """The values of some integer vectors, with one wait for each device."""
    by_device: dict[torch.device, list[int]] = {}
    for number, vector in enumerate(vectors):
        by_device.setdefault(vector.device, []).append(number)
    found: dict[int, list[int]] = {}
    for numbers in by_device.values():
        parts = (
            torch.cat([vectors[n] for n in numbers]).cpu().split([len(vectors[n]) for n in numbers])
        )
        found.update(zip(numbers, map(Tensor.tolist, parts), strict=True))
    return [found[number] for number in range(len(vectors))]


def _counted(table: Tensor, samples: int) -> Tensor:
    """How many entries are nobody's, each sample's and shared, and how many are out of order."""
    bins = table.clamp(max=samples) + 1
    counts = table.new_zeros(samples + 3).index_add_(0, bins, torch.ones_like(bins))
    counts[-1] = (table.diff() < 0).sum()
    return counts


class Tally:
    """Counts the owners in the tables of some states.

    Attributes:
        answers: The values of the `questions`, which are read along with the counts.
    """

    def __init__(self, states: Iterable[State], samples: int, questions: Sequence[Tensor]) -> None:
        self._samples = samples
        tables = {
            id(state.table): state.table
            for state in states
            if isinstance(state, Owners) and state.table is not None and state is not NO_GRADIENT
        }
        vectors = [*(_counted(table, samples) for table in tables.values()), *questions]
        values = read_all(vectors) if vectors else []
        self._counts = dict(zip(tables, values, strict=False))
        self.answers = values[len(tables) :]
        self._segments: dict[Hashable, Segments] = {}

    def is_proved(self, state: State) -> bool:
        """Whether each element has one owner at most."""
        if not isinstance(state, Owners):
            return False
        return state.table is None or state is NO_GRADIENT or not self._counts[id(state.table)][-2]

    def layout(self, owners: Owners, shape: Shape) -> Layout:
        """The layout of a site with a proved state."""
        samples, counts = self._samples, None
        if owners is NO_GRADIENT:
            return SILENT
        if owners.table is not None:
            unowned, *counts, _, disordered = self._counts[id(owners.table)]
            if unowned == owners.count:
                return SILENT
            if not (unowned or disordered) and min(counts) == max(counts):
                owners, counts = Owners(owners.inner * counts[0], samples), None
        first, stop, run = owners.axes(shape) if owners.count > 1 else (0, 1, shape[0])
        if owners.table is None and stop - first == 1:
            return Regular(first, samples, shape[first] // (samples * run), run)
        rows = math.prod(shape[first:stop])
        if (key := (id(owners.table), run, rows)) not in self._segments:
            listed = owners.grid(shape).flatten().expand(rows).contiguous()
            each = [count * (rows // owners.count) for count in counts or [1] * samples]
            self._segments[key] = Segments(listed, each)
        return Ragged(first, self._segments[key], stop - first)
