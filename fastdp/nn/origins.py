"""Tells sample data from weights and constants while a model runs.

An origin only decides where sites are made and what counts as mixing. The probe finds every layout,
so a wrong origin costs speed or a refusal, and never exactness.
"""

from collections.abc import Mapping
from typing import Any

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
        return WEIGHT if is_guarded(tensor, channel) else DATA
    return WEIGHT if mark == channel or _derives_from_parameters(tensor.grad_fn, channel) else DATA


def _tensors_within(value: Any, depth: int = 6) -> list[Tensor]:
    """A batch may be an object of any class."""
    if isinstance(value, Tensor):
        return [value]
    if not depth or isinstance(value, nn.Module | type | str) or callable(value):
        return []
    if isinstance(value, Mapping):
        value = list(value.values())
    elif not isinstance(value, list | tuple):
        slots = getattr(type(value), "__slots__", ())
        value = [*getattr(value, "__dict__", {}).values(), *(getattr(value, s, 0) for s in slots)]
    return [tensor for item in value for tensor in _tensors_within(item, depth - 1)]


def _is_broadcast(tensor: Tensor, others: list[Tensor]) -> bool:
    """Whether it is shaped like position ids for all samples: `[1, ...]`, or integers `[T]`."""
    if tensor.dim() == 0:
        return True
    size, leading = tensor.shape[0], {other.shape[0] for other in others}
    if size == 1:
        return bool(leading - {1})
    positions = tensor.dim() == 1 and not tensor.is_floating_point()
    return positions and size not in leading and any(size in other.shape for other in others)


def mark_inputs(inputs: Any, channel: int) -> None:
    tensors = [tensor for tensor in _tensors_within(inputs) if not tensor.is_nested]
    for tensor in tensors:
        others = [other for other in tensors if other is not tensor and other.dim()]
        if tensor.requires_grad and origin(tensor, channel) == WEIGHT:
            continue
        if not isinstance(tensor, nn.Parameter) and not _is_broadcast(tensor, others):
            mark_data(tensor)
