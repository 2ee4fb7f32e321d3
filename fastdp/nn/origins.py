"""Tells sample data from weights and constants while a model runs.

An origin decides where sites are made, and the probe finds every layout. So a wrong origin never
makes a gradient inexact. But data that is taken for a constant may be mixed without a refusal.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from fastdp.clipping.graph import is_compiled
from fastdp.clipping.site import LEAF, is_guarded, is_site_node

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


def is_marked_weight(tensor: Tensor) -> bool:
    return tensor.__dict__.get(_MARK, DATA) != DATA


def _derives_from_parameters(head: Any, channel: int) -> bool:
    seen, waiting = {head}, [head]
    while waiting:
        node = waiting.pop()
        if type(node) is LEAF:
            if not is_guarded(node.variable, channel):
                return False
        elif is_site_node(node):
            if node.on_data or node.channel != channel:
                return False
        elif is_compiled(node):
            return False
        else:
            children = {child for child, _ in node.next_functions if child is not None} - seen
            seen |= children
            waiting += children
    return True


def origin(tensor: Tensor, channel: int) -> str:
    mark = tensor.__dict__.get(_MARK)
    if mark == DATA:
        return DATA
    base = tensor._base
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


def _items(value: Any, depth: int = 6) -> list[Any]:
    """The tensors in a batch, which may be an object of any class, and any other data in it."""
    if isinstance(value, Tensor) or hasattr(value, "__array_interface__"):
        return [value]
    if not depth or callable(value):
        return []
    if isinstance(value, Mapping):
        value = list(value.values())
    elif not isinstance(value, list | tuple):
        slots = getattr(type(value), "__slots__", ())
        value = [*getattr(value, "__dict__", {}).values(), *(getattr(value, s, 0) for s in slots)]
    elif value and all(isinstance(item, int | float | str | bytes) for item in value):
        return [value]
    return [item for part in value for item in _items(part, depth - 1)]


def _is_broadcast(tensor: Tensor, others: list[Tensor]) -> bool:
    """Whether it is for all samples: `[1, ...]` beside a larger batch, or positions `[T]`."""
    if tensor.dim() == 0:
        return True
    if len(tensor) == 1:
        return any(len(other) != 1 for other in others)
    if tensor.dim() > 1 or tensor.is_floating_point() or tensor.dtype == torch.bool:
        return False
    return any(len(tensor) in other.shape[1:] for other in others) and bool(
        (tensor.diff() == 1).all()
    )


def mark_inputs(inputs: list[Any], channel: int) -> bool:
    """Returns whether there is data among them that is not yet a tensor."""
    items = [item for value in inputs for item in _items(value)]
    tensors = [item for item in items if isinstance(item, Tensor) and not item.is_nested]
    for tensor in tensors:
        if isinstance(tensor, nn.Parameter) or origin(tensor, channel) == WEIGHT:
            continue
        if _is_broadcast(
            tensor, [other for other in tensors if other is not tensor and other.dim()]
        ):
            tensor.__dict__.pop(_MARK, None)
        else:
            mark_data(tensor)
    return not tensors or len(tensors) < len(items)
