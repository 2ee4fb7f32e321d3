"""Tells sample data from weights and constants while a model runs.

An origin decides where sites are made, and layouts are found apart from it. So a wrong origin never
makes a gradient inexact. But data that is taken for a constant may be mixed without a refusal.
"""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from fastdp._containers import items_of
from fastdp._engine.graph import Edge, is_site_node, walk
from fastdp._engine.input_marks import is_broadcast, without_offsets
from fastdp._engine.sites.contract import is_guarded
from fastdp._torch_compat.nodes import LEAF, is_compiled
from fastdp._torch_compat.tensors import base_of

# Derived from the model's inputs; from trainable parameters and constants alone; from neither.
DATA, WEIGHT, CONSTANT = "data", "weight", "constant"
# Holds DATA, or the channel of the clipper whose parameters a weight is derived from.
_MARK = "_fastdp_origin"


def mark_data(tensor: Tensor) -> Tensor:
    tensor.__dict__[_MARK] = DATA
    return tensor


def mark_weight(tensor: Tensor, channel: int) -> Tensor:
    if tensor.grad_fn is not None:
        tensor.__dict__[_MARK] = channel
    return tensor


def is_marked_data(tensor: Tensor) -> bool:
    return tensor.__dict__.get(_MARK) == DATA


def is_marked_weight(tensor: Tensor) -> bool:
    return tensor.__dict__.get(_MARK, DATA) != DATA


def _derives_from_parameters(head: Any, channel: int) -> bool:
    """Whether all that a node depends on is parameters of the clipper on `channel`."""

    def follow(node: Any) -> Sequence[Edge] | None:
        if type(node) is LEAF:
            return () if is_guarded(node.variable, channel) else None
        if is_site_node(node):
            return None if node.on_data or node.channel != channel else ()
        return None if is_compiled(node) else node.next_functions

    return walk([head], follow) is not None


def origin(tensor: Tensor, channel: int) -> str:
    """Returns DATA, WEIGHT or CONSTANT, from the tensor's mark or else from its graph."""
    mark = tensor.__dict__.get(_MARK)
    if mark == DATA:
        return DATA
    base = base_of(tensor)
    if base is not None and base.__dict__.get(_MARK) == DATA:
        return DATA
    if not tensor.requires_grad:
        return CONSTANT
    if tensor.grad_fn is None:
        if is_guarded(tensor, channel):
            return WEIGHT
        # A view that was taken under no_grad claims to require a gradient, and carries none.
        return CONSTANT if base is not None and base.requires_grad else DATA
    return WEIGHT if mark == channel or _derives_from_parameters(tensor.grad_fn, channel) else DATA


def _data_in(value: Any, depth: int = 6) -> list[Any]:
    """The tensors in a batch, which may be an object of any class, and any other data in it."""
    if isinstance(value, Tensor) or hasattr(value, "__array_interface__"):
        return [value]
    if not depth or callable(value):
        return []
    plain = isinstance(value, list | tuple) and value
    if plain and all(isinstance(item, int | float | str | bytes) for item in value):
        return [value]
    parts = items_of(value, any_object=True).values()
    return [item for part in parts for item in _data_in(part, depth - 1)]


def mark_inputs(inputs: list[Any], channel: int) -> bool:
    """Marks the model's inputs as data. Returns whether some of them are not yet tensors."""
    items = [item for value in inputs for item in _data_in(value)]
    tensors = [item for item in items if isinstance(item, Tensor) and not item.is_nested]
    batches = [tensor for tensor in without_offsets(tensors) if tensor.dim()]
    for tensor in tensors:
        if isinstance(tensor, nn.Parameter) or origin(tensor, channel) == WEIGHT:
            continue
        if is_broadcast(tensor, [other for other in batches if other is not tensor]):
            tensor.__dict__.pop(_MARK, None)
        else:
            mark_data(tensor)
    return not tensors or len(tensors) < len(items)
