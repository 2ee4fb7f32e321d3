"""Reads the autograd graph behind the losses before any of it runs."""

import functools
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastdp.clipping.site import LEAF, SiteNode
from fastdp.errors import FastDPError


class Survey(NamedTuple):
    """`links` holds the kinds of each two nodes that meet: a new pair means a new computation."""

    leaves: list[Tensor]
    sites: list[SiteNode]
    links: set[tuple[object, object]]


def operation(node: Any) -> str:
    """Such as "Mul" for `MulBackward0`."""
    return node.name().rpartition("::")[2].partition("Backward")[0]


def is_compiled(node: Any) -> bool:
    """Sites inside a compiled graph have no nodes of their own."""
    return type(node).__name__ == "CompiledFunctionBackward"


def behind(heads: Iterable[Any]) -> list[Any]:
    """`heads`, and every node that they lead to."""
    found = dict.fromkeys(heads)
    waiting = list(found)
    while waiting:
        for child, _ in waiting.pop().next_functions:
            if child is not None and child not in found:
                found[child] = None
                waiting.append(child)
    return list(found)


@functools.cache
def _axes_attributes(kind: object) -> list[str] | None:
    """None for a site."""
    if getattr(kind, "is_site", False):
        return None
    return [name for name in dir(kind) if name.startswith("_saved_dim")]


def _indices_in_order(node: Any) -> tuple[bool, ...]:
    """For each vector of integers that a compiled graph has saved, whether it counts up from zero.

    Its nodes cannot be read. If it indexes rows, they lie in order only as long as it does.
    """
    if any(saved.unpack_hook for saved in node._raw_saved_tensors):
        return ()  # To unpack a checkpoint's would run its forward again.
    vectors = [
        t for t in node.saved_tensors if t.dim() == 1 and t.dtype in (torch.int32, torch.int64)
    ]
    found = [(v == torch.arange(len(v), device=v.device)).all() for v in vectors]
    if len(found) > 1 and not found[0].is_cpu and len({one.device for one in found}) == 1:
        return tuple(torch.stack(found).tolist())  # One wait for the device.
    return tuple(map(bool, found))


def survey(root: Tensor) -> Survey:
    """A site is known by its key; any other node by its type and the axes that it works on."""
    if root.grad_fn is None:
        return Survey([root], [], set())
    found = Survey([], [], set())
    kinds: dict[Any, object] = {}
    waiting: list[tuple[object, Any]] = [(None, ((root.grad_fn, 0),))]
    while waiting:
        parent, edges = waiting.pop()
        for node, _ in edges:
            if node is None:
                continue
            kind: Any = kinds.get(node)
            if kind is None:
                kind = type(node)
                names = _axes_attributes(kind)
                if names is None:
                    kind = node.key
                    found.sites.append(node)
                elif is_compiled(node):
                    kind = (kind, _indices_in_order(node))
                elif names:
                    kind = (kind, *[getattr(node, name) for name in names])
                kinds[node] = kind
                if kind is LEAF:
                    found.leaves.append(node.variable)
                else:
                    waiting.append((kind, node.next_functions))
            found.links.add((parent, kind))
    return found


def refuse_reentrant_checkpoints(found: Survey) -> None:
    """Their parameters are not in the graph, so no pass over it would reach them."""
    if any(
        getattr(kind, "__name__", "") == "CheckpointFunctionBackward" for _, kind in found.links
    ):
        raise FastDPError(
            "Reentrant gradient checkpointing hides its layers from the backward pass that clips. "
            "Call checkpoint(..., use_reentrant=False)."
        )
