"""Reads the autograd graph behind the losses before any of it runs."""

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


def _kind(node: Any) -> object:
    return id(node.parameters[0]) if type(node) is _SITE else type(node)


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
