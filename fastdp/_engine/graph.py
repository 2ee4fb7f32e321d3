"""Walks the autograd graph behind the losses, before any of it runs."""

from collections.abc import Callable, Hashable, Iterable
from operator import attrgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastdp._torch_compat import nodes, saved_values
from fastdp._torch_compat.node_families import Family, families_of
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
    """What a graph holds."""

    edges: dict[Any, tuple[Edge, ...]]  # Of each node, starting with the last of the forward.
    families: dict[Any, Family]
    leaves: list[Tensor]
    sites: list[Any]
    opaque: list[Any]  # Its custom functions and compiled graphs.
    pack_hooks: list[Any]  # The hooks for saved tensors that its sites were made under.

    @property
    def is_checkpointed(self) -> bool:
        """Whether reading a node's saved tensors may run a part of the forward again."""
        return bool(self.pack_hooks)

    @property
    def draws_anew(self) -> bool:
        """Whether a checkpoint may draw other random numbers when it runs again."""
        return any(map(saved_values.draws_anew, self.pack_hooks))


_LISTED = (Family.LEAF, Family.SITE, Family.OPAQUE)


def survey_from(last: Any) -> Survey:
    """Lists the graph behind a node."""
    edges = behind([last])
    families = dict(zip(edges, families_of(edges), strict=True))
    found: dict[Family, list[Any]] = {family: [] for family in _LISTED}
    for node, family in families.items():
        if family in found:
            found[family].append(node)
    leaves, sites, opaque = found.values()
    hooks = [site.pack_hook for site in sites if site.pack_hook is not None]
    return Survey(edges, families, [node.variable for node in leaves], sites, opaque, hooks)


def survey(root: Tensor) -> Survey:
    """Lists the graph behind a tensor that requires a gradient."""
    return Survey({}, {}, [root], [], [], []) if root.grad_fn is None else survey_from(root.grad_fn)


def _orders_of_indices(node: Any) -> tuple[int, ...]:
    """How orderly each vector of integers is that an opaque node has saved, and may index rows by.

    It is 2 for 0, 1, 2, …, 1 for counting up in equal runs, and else 0.
    """
    found = []
    for saved in saved_values.function_tensors(node):
        if saved.dim() == 1 and len(saved) and saved.dtype in (torch.int32, torch.int64):
            places = torch.arange(len(saved), device=saved.device)
            in_runs = saved == places * (saved[-1] + 1) // len(saved)
            found.append(in_runs.all().long() + (saved == places).all())
    if len({one.device for one in found}) == 1:
        return tuple(torch.stack(found).tolist())  # One wait for the device.
    return tuple(map(int, found))


def fingerprint(found: Survey) -> Hashable:
    """A key that is equal only for graphs with the same nodes, edges and axes, at any sizes."""
    places = {node: place for place, node in enumerate(found.edges)}
    parts: list[Any] = []
    for node, edges in found.edges.items():
        family, kind = found.families[node], type(node)
        if family is Family.SITE:
            details = node.key
        elif family is Family.OPAQUE:
            details = node.name(), _orders_of_indices(node)
        else:
            details = node.name(), *nodes.saved_axes(node)
        parts.append((kind, details, *[(places.get(child), output) for child, output in edges]))
    return tuple(parts)


def refuse_reentrant_checkpoints(found: Survey) -> None:
    """Raises if the graph has one: its parameters are not in the graph, so no pass reaches them."""
    if any(nodes.is_reentrant_checkpoint_type(type(node)) for node in found.opaque):
        raise FastDPError(
            "Reentrant gradient checkpointing hides its layers from the backward pass that clips. "
            "Call checkpoint(..., use_reentrant=False)."
        )
