"""Reads the autograd graph behind the losses before any of it runs."""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastdp.clipping.site import Site
from fastdp.errors import FastDPError

_LEAF: Any = torch._C._functions.AccumulateGrad
_SITE: Any = Site._backward_cls


class Survey(NamedTuple):
    """`links` holds the kinds of each two nodes that meet: a new pair means a new computation."""

    leaves: list[Tensor]
    links: set[tuple[object, object]]


@functools.cache
def _axes_attributes(kind: object) -> list[str]:
    return [name for name in dir(kind) if name.startswith("_saved_dim")]


def _kind(node: Any) -> object:
    """A site is known by its weight; any other node by its type and the axes that it works on."""
    kind: object = type(node)
    if kind is _SITE:
        return id(node.parameters[0])
    names = _axes_attributes(kind)
    return (kind, *[getattr(node, name) for name in names]) if names else kind


def survey(root: Tensor) -> Survey:
    first: Any = root.grad_fn
    if first is None:
        return Survey([root], set())
    found = Survey([], {(None, _kind(first))})
    seen, waiting = {first}, [(first, _kind(first))]
    while waiting:
        node, kind = waiting.pop()
        for child, _ in node.next_functions:
            if child is None:
                continue
            child_kind = _kind(child)
            found.links.add((kind, child_kind))
            if child not in seen:
                seen.add(child)
                if child_kind is _LEAF:
                    found.leaves.append(child.variable)
                else:
                    waiting.append((child, child_kind))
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
