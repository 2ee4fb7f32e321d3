"""Finds the sites whose rows may belong to other samples in the next step.

A layout is remembered only if the graph takes a site's rows to the losses by views. Where it uses
indices, or cuts them into pieces, a layout that looks regular may be so by chance: each user had as
many records, or each sample sent an expert as many tokens.
"""

import itertools
import math
import operator
from typing import Any

from torch import Tensor

from fastdp._engine.graph import Edge, behind, walk
from fastdp._engine.sites.contract import SiteNode
from fastdp._torch_compat import nodes
from fastdp._torch_compat.nodes import is_compiled, operation


def _indexed_size(node: Any, shape: list[int]) -> int | None:
    """The size of the axis along which a gather or a scatter moves rows."""
    axis = nodes.indexed_axis(node)
    return shape[axis] if -len(shape) <= axis < len(shape) else None


def _viewed(before: list[int], axis: int, after: list[int]) -> list[int]:
    """The sizes of the axes of a view that `axis` has gone into."""
    start, stop = math.prod(before[:axis]), math.prod(before[: axis + 1])
    ends = [1, *itertools.accumulate(after, operator.mul)]
    return [size for i, size in enumerate(after) if ends[i] < stop and ends[i + 1] > start]


class Reindexing:
    """Follows axes of rows forward through one graph, from the sites to the losses."""

    def __init__(self, root: Tensor, samples: int) -> None:
        self._samples = samples
        # Who uses each node: the user, the position among its inputs, and which output it takes.
        self._users: dict[Any, list[tuple[Any, int, int]]] = {}
        for node, edges in behind([root.grad_fn]).items():
            for position, (child, output) in enumerate(edges):
                self._users.setdefault(child, []).append((node, position, output))
        self._steady: set[tuple[Any, int, bool]] = set()

    def follows_compiled_graphs(self) -> bool:
        """Whether the first axis of any compiled graph's output is reindexed afterwards."""
        return any(
            self.follows(node, output.shape[0])
            for node in self._users
            if is_compiled(node)
            for output in nodes.outputs_of(node)
            if output.shape
        )

    def follows(self, site: SiteNode, rows: int) -> bool:
        """Whether an axis of `rows` at the site is reindexed on its way to the losses."""
        visited = walk([(site, rows, rows != self._samples)], self._later_states)
        self._steady.update(visited or ())
        return visited is None

    def _later_states(self, state: tuple[Any, int, bool]) -> list[Edge] | None:
        """A state is a node, the size of the axis there, and whether samples are folded into it."""
        (node, rows, folded), found = state, []
        for user, position, output in self._users.get(node, ()):
            before = list(nodes.outputs_of(node)[output].shape)
            onward = self._onward(user, position, before, rows, folded)
            if onward is None:
                return None
            later = user, onward, folded and onward != self._samples
            if onward and later not in self._steady:
                found.append((later, position))
        return found

    def _onward(
        self, user: Any, position: int, before: list[int], rows: int, folded: bool
    ) -> int | None:
        """The size of the axis after `user`: 0 if it ends harmlessly, None if it is reindexed."""
        name, after = operation(user), [list(item.shape) for item in nodes.outputs_of(user)]
        scatters = name in nodes.SCATTERS and (position > 0 or name == nodes.SEGMENT_REDUCE)
        permutes = name in nodes.GATHERS and after[0] == before
        if (scatters or permutes) and _indexed_size(user, before) == rows:
            return None
        if name in nodes.VIEWS and after[0].count(rows) < before.count(rows):
            sizes = _viewed(before, before.index(rows), after[0])
            if self._samples in sizes:
                return self._samples
            return max((size for size in sizes if size % self._samples == 0), default=0)
        if any(rows in shape for shape in after):
            return rows
        return (
            None if folded and rows in before and after[0] and name not in nodes.EQUAL_SPLITS else 0
        )
