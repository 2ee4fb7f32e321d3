"""Finds the sites whose rows may belong to other samples in the next step.

A layout is remembered only if the graph takes a site's rows to the losses by views. Where it uses
indices, or cuts them into pieces, a layout that looks regular may be so by chance: each user had as
many records, or each sample sent an expert as many tokens.
"""

from typing import Any

from torch import Tensor

from fastdp.clipping.graph import behind, operation
from fastdp.clipping.site import SiteNode

GATHERS = {"Index", "IndexSelect", "Gather", "Sort", "Topk", "Take", "Embedding"}
SCATTERS = {"IndexAdd", "IndexCopy", "IndexPut", "IndexPutImpl", "IndexReduce", "MaskedScatter"}
SCATTERS |= {"Scatter", "ScatterAdd", "ScatterReduce", "SegmentReduce"}
_VIEWS = {"View", "UnsafeView", "ReshapeAlias", "Split", "UnsafeSplit"}


def _indexed_size(node: Any, shape: list[int]) -> int | None:
    if operation(node) == "Index":
        axis = next(i for i, index in enumerate(node._saved_indices) if index is not None)
    else:
        # A negative axis is reported as unsigned.
        axis = (getattr(node, "_saved_dim", 0) + 2**63) % 2**64 - 2**63
    return shape[axis] if -len(shape) <= axis < len(shape) else None


class Regrouping:
    def __init__(self, root: Tensor, samples: int) -> None:
        self._samples = samples
        # Who uses each node: the user, the position among its inputs, and which output it takes.
        self._users: dict[Any, list[tuple[Any, int, int]]] = {}
        for node in behind([root.grad_fn]):
            for position, (child, output) in enumerate(node.next_functions):
                self._users.setdefault(child, []).append((node, position, output))
        self._steady: set[tuple[Any, int]] = set()

    def follows(self, site: SiteNode, rows: int) -> bool:
        """Whether an axis of `rows` at the site is regrouped on its way to the losses."""
        seen, waiting = {(site, rows)}, [site]
        while waiting:
            node: Any = waiting.pop()
            for user, position, output in self._users.get(node, ()):
                verdict = self._judge(user, position, node._input_metadata[output].shape, rows)
                if verdict:
                    return True
                if (
                    verdict is None
                    and (user, rows) not in seen
                    and (user, rows) not in self._steady
                ):
                    seen.add((user, rows))
                    waiting.append(user)
        self._steady |= seen
        return False

    def _judge(self, user: Any, position: int, before: list[int], rows: int) -> bool | None:
        """True if `user` regroups the axis, False if it ends it harmlessly, None if it keeps it."""
        name, after = operation(user), [list(item.shape) for item in user._input_metadata]
        scatters = name in SCATTERS and (position > 0 or name == "SegmentReduce")
        permutes = name in GATHERS and after[0] == list(before)
        if (scatters or permutes) and _indexed_size(user, before) == rows:
            return True
        if name in _VIEWS and after[0].count(rows) < list(before).count(rows):
            return False
        if any(rows in shape for shape in after):
            return None
        return rows != self._samples and rows in before and after[0] != []
