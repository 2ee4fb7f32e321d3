"""Remembers which guesses and declarations the probe has confirmed, each for one exact graph."""

import math
from collections.abc import Hashable
from typing import Any

from fastdp._engine.objective import Objective
from fastdp._engine.rows.compiled import CompiledLayouts
from fastdp._engine.rows.ownership import NO_GRADIENT, Owners, State
from fastdp._engine.rows.proved_rows import ProvedRows
from fastdp._torch_compat import nodes


class Claims:
    """All that one proof has taken on trust.

    Attributes:
        compiled: The layouts inside its compiled graphs.
        largest_batch: The most samples with which the probe has confirmed it.
    """

    def __init__(self) -> None:
        self.compiled, self.largest_batch = CompiledLayouts(), 0


class CheckedGraph:
    """What the probe has shown for the graphs with one fingerprint."""

    def __init__(self) -> None:
        # The places of the opaque nodes that do not leave rows where they are.
        self._refuted: set[int] = set()
        self._claims: dict[Hashable, Claims] = {}

    def refuted(self, objective: Objective) -> list[Any]:
        return [node for place, node in enumerate(objective.survey.edges) if place in self._refuted]

    def refute(self, objective: Objective, refuted: set[Any]) -> None:
        places = enumerate(objective.survey.edges)
        self._refuted.update(place for place, node in places if node in refuted)

    def claims_of(self, objective: Objective, rows: ProvedRows) -> Claims:
        """The same object for each proof that guesses and declares the same."""
        places, proof = {node: n for n, node in enumerate(objective.survey.edges)}, rows.proof
        key = (
            tuple(forms_of(node, states) for node, states in proof.opaque.items()),
            tuple((places[guess.node], guess.position) for guess in proof.guesses),
            tuple(places[site] for site in rows.declared),
            _equal_sizes(objective.samples, rows),
        )
        if key not in self._claims:
            self._claims[key] = Claims()
        return self._claims[key]


def forms_of(node: Any, states: dict[int, State]) -> tuple[Hashable, ...]:
    """Where the samples are in each output, apart from sizes. None stands for ragged owners."""
    found: list[Hashable] = []
    for number, state in sorted(states.items()):
        shape = nodes.outputs_of(node)[number].shape
        if isinstance(state, Owners) and state.table is None:
            first, stop, _ = state.axes(shape)
            found.append((first, stop, math.prod(shape[first:]) // (state.inner * state.count)))
        else:
            found.append(() if state is NO_GRADIENT else None)
    return tuple(found)


def _equal_sizes(samples: int, rows: ProvedRows) -> tuple[int, ...]:
    """Which sizes are 1, or equal to another. Such axes can stand in for each other by chance."""
    sizes = [1, samples]
    for node in rows.proof.opaque:
        inputs = (nodes.outputs_of(one)[n] for one, n in node.next_functions if one is not None)
        sizes += (size for like in (*nodes.outputs_of(node), *inputs) for size in like.shape)
    labels: dict[int, int] = {}
    found = [labels.setdefault(size, len(labels)) for size in sizes]
    if rows.declaration is not None:
        packed = {rows.declaration.sequences: -1, rows.declaration.length: -2, 1: -3}
        shapes = (site.shape[: site.row_axes] for site in rows.declared)
        found += (packed.get(size, -4) for shape in shapes for size in shape)
    return tuple(found)
