"""Walks the autograd graph behind the losses, before any of it runs."""

import functools
from collections.abc import Callable, Iterable
from operator import attrgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastdp._torch_compat import nodes
from fastdp._torch_compat.nodes import LEAF
from fastdp.errors import FastDPError

# A node of the autograd graph or None, and the number of one of its outputs.
Edge = tuple[Any, int]
# The edges from a node towards the inputs of its forward.
inputs_of: Callable[[Any], Any] = attrgetter("next_functions")


def walk(
    starts: Iterable[Any], follow: Callable[[Any], Iterable[Edge] | None]
) -> dict[Any, Any] | None:
    """Visits `starts`, and once each all that `follow` leads to from there.

    Returns what `follow` gave for each, in the order of discovery. If `follow` returns None, the
    walk ends at once and returns None. Anything hashable may stand in the place of a node.
    """
    found: dict[Any, Any] = dict.fromkeys(starts)
    waiting = list(found)
    while waiting:
        node = waiting.pop()
        edges = found[node] = follow(node)
        if edges is None:
            return None
        for child, _ in edges:
            if child is not None and child not in found:
                found[child] = None
                waiting.append(child)
    return found


def behind(
    starts: Iterable[Any], follow: Callable[[Any], Iterable[Edge]] = inputs_of
) -> dict[Any, Any]:
    """A `walk` that does not end early. By default it finds all that `starts` depend on."""
    return walk(starts, follow) or {}


def is_site_node(node: object) -> bool:
    return getattr(type(node), "is_site", False)


def inputs_until_sites(node: Any) -> Iterable[Edge]:
    """A `follow` for walks that end at sites."""
    return () if is_site_node(node) else node.next_functions


class Survey(NamedTuple):
    """What a graph holds. `links` has the kinds of each two nodes that meet.

    A graph with a link that no earlier one had is a new computation, and is probed.
    """

    leaves: list[Tensor]
    sites: list[Any]
    links: set[tuple[object, object]]


_SITE, _COMPILED = "site", "compiled"


@functools.cache
def _identified_by(kind: type) -> str | list[str]:
    """What tells two nodes of one class apart: often the attributes that hold their axes."""
    if getattr(kind, "is_site", False):
        return _SITE
    return _COMPILED if nodes.is_compiled_type(kind) else nodes.axis_attributes(kind)


def _indices_in_order(node: Any) -> tuple[bool, ...]:
    """For each vector of integers that a compiled graph has saved, whether it counts up from zero.

    Its nodes cannot be read. If it indexes rows, they lie in order only as long as it does.
    """
    if nodes.has_packed_tensors(node):
        return ()  # To unpack a checkpoint's would run its forward again.
    vectors = [
        t for t in node.saved_tensors if t.dim() == 1 and t.dtype in (torch.int32, torch.int64)
    ]
    found = [(v == torch.arange(len(v), device=v.device)).all() for v in vectors]
    if len(found) > 1 and not found[0].is_cpu and len({one.device for one in found}) == 1:
        return tuple(torch.stack(found).tolist())  # One wait for the device.
    return tuple(map(bool, found))


def survey(root: Tensor) -> Survey:
    """Lists the graph. A site's kind is its key, and another node's its class and its axes."""
    if root.grad_fn is None:
        return Survey([root], [], set())
    graph, kinds = behind([root.grad_fn]), dict[Any, object]()
    leaves, sites = [], []
    for node in graph:
        kind: Any = type(node)
        marks = _identified_by(kind)
        if marks is _SITE:
            kind = node.key
            sites.append(node)
        elif marks is _COMPILED:
            kind = (kind, _indices_in_order(node))
        elif marks:
            kind = (kind, *[getattr(node, name) for name in marks])
        elif kind is LEAF:
            leaves.append(node.variable)
        kinds[node] = kind
    links = {
        (kinds[node], kinds[child])
        for node, edges in graph.items()
        for child, _ in edges
        if child is not None
    }
    return Survey(leaves, sites, links | {(None, kinds[root.grad_fn])})


def refuse_reentrant_checkpoints(found: Survey) -> None:
    """Raises if the graph has one: its parameters are not in the graph, so no pass reaches them."""
    if any(nodes.is_reentrant_checkpoint_type(kind) for _, kind in found.links):
        raise FastDPError(
            "Reentrant gradient checkpointing hides its layers from the backward pass that clips. "
            "Call checkpoint(..., use_reentrant=False)."
        )
