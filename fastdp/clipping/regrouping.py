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

from fastdp.clipping.graph import behind, is_compiled, operation
from fastdp.clipping.site import SiteNode

GATHERS = {"Index", "IndexSelect", "Gather", "Sort", "Topk", "Take", "Embedding"}
SCATTERS = {"IndexAdd", "IndexCopy", "IndexPut", "IndexPutImpl", "IndexReduce", "MaskedScatter"}
SCATTERS |= {"Scatter", "ScatterAdd", "ScatterReduce", "SegmentReduce"}
_VIEWS = {"View", "UnsafeView", "ReshapeAlias"}
_HALVES = {"Split", "UnsafeSplit"}


def _indexed_size(node: Any, shape: list[int]) -> int | None:
    if operation(node) == "Index":
        axis = next(i for i, index in enumerate(node._saved_indices) if index is not None)
    else:
        # A negative axis is reported as unsigned.
        axis = (getattr(node, "_saved_dim", 0) + 2**63) % 2**64 - 2**63
    return shape[axis] if -len(shape) <= axis < len(shape) else None


def _viewed(before: list[int], axis: int, after: list[int]) -> list[int]:
    """The sizes of the axes of a view that `axis` has gone into."""
    start, stop = math.prod(before[:axis]), math.prod(before[: axis + 1])
    ends = [1, *itertools.accumulate(after, operator.mul)]
    return [size for i, size in enumerate(after) if ends[i] < stop and ends[i + 1] > start]


class Regrouping:
    def __init__(self, root: Tensor, samples: int) -> None:
        self._samples = samples
        # Who uses each node: the user, the position among its inputs, and which output it takes.
        self._users: dict[Any, list[tuple[Any, int, int]]] = {}
        for node in behind([root.grad_fn]):
            for position, (child, output) in enumerate(node.next_functions):
                self._users.setdefault(child, []).append((node, position, output))
        self._steady: set[tuple[Any, int, bool]] = set()

    def follows_compiled_graphs(self) -> bool:
        return any(
            self.follows(node, output.shape[0])
            for node in self._users
            if is_compiled(node)
            for output in node._input_metadata
            if output.shape
        )

    def follows(self, site: SiteNode, rows: int) -> bool:
        """Whether an axis of `rows` at the site is regrouped on its way to the losses."""
        seen = {(site, rows, rows != self._samples)}
        waiting = list(seen)
        while waiting:
            node: Any
            node, rows, folded = waiting.pop()
            for user, position, output in self._users.get(node, ()):
                before = list(node._input_metadata[output].shape)
                onward = self._onward(user, position, before, rows, folded)
                if onward is None:
                    return True
                state = user, onward, folded and onward != self._samples
                if onward and state not in seen and state not in self._steady:
                    seen.add(state)
                    waiting.append(state)
        self._steady |= seen
        return False

    def _onward(
        self, user: Any, position: int, before: list[int], rows: int, folded: bool
    ) -> int | None:
        """The size of the axis after `user`: 0 if it ends harmlessly, None if it is regrouped."""
        name, after = operation(user), [list(item.shape) for item in user._input_metadata]
        scatters = name in SCATTERS and (position > 0 or name == "SegmentReduce")
        permutes = name in GATHERS and after[0] == before
        if (scatters or permutes) and _indexed_size(user, before) == rows:
            return None
        if name in _VIEWS and after[0].count(rows) < before.count(rows):
            sizes = _viewed(before, before.index(rows), after[0])
            if self._samples in sizes:
                return self._samples
            return max((size for size in sizes if size % self._samples == 0), default=0)
        if any(rows in shape for shape in after):
            return rows
        return None if folded and rows in before and after[0] and name not in _HALVES else 0
