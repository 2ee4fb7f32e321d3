"""Takes apart and rebuilds the containers in which users pass batches, outputs and states."""

import copy
import dataclasses
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from typing import Any

import torch
from torch import Tensor

_ATOMS = frozenset({type(None), bool, int, float, str, torch.Size, torch.dtype, torch.device})
_SEQUENCES = (tuple, list)


def items_of(value: Any, *, any_object: bool = False) -> dict[Any, Any]:
    """The contents of a mapping, list, tuple or dataclass, by key, position or name.

    With `any_object`, other objects give their attributes, except for tensors and callables.
    """
    if isinstance(value, Mapping):
        return dict(value.items())
    if isinstance(value, list | tuple):
        return dict(enumerate(value))
    if any_object and not (callable(value) or isinstance(value, Tensor)):
        slots = (name for kind in type(value).__mro__ for name in getattr(kind, "__slots__", ()))
        names = [*getattr(value, "__dict__", ()), *slots]
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        names = [field.name for field in dataclasses.fields(value)]
    else:
        return {}
    present = (name for name in names if not name.startswith("__") and hasattr(value, name))
    return {name: getattr(value, name) for name in present}


def with_items(container: Any, items: dict[Any, Any], *, in_place: bool = False) -> Any:
    """A container of the same class that holds `items`. `in_place` may reuse the given one."""
    kind = type(container)
    if isinstance(container, list | tuple):
        return getattr(kind, "_make", kind)(items.values())
    if isinstance(container, Mapping) and not isinstance(container, MutableMapping):
        return kind(items)
    container = container if in_place else copy.copy(container)
    for key, item in items.items():
        if isinstance(container, MutableMapping):
            container[key] = item
        else:
            object.__setattr__(container, key, item)
    return container


def leaves_of(value: Any) -> Iterator[Any]:
    """Everything in `value` that holds no items itself."""
    items = items_of(value)
    if not items:
        yield value
    for item in items.values():
        yield from leaves_of(item)


def map_leaves(function: Callable[[Any], Any], value: Any) -> Any:
    """A copy of `value` in which `function` has been applied to each leaf."""
    if items := items_of(value):
        return with_items(value, {key: map_leaves(function, item) for key, item in items.items()})
    return function(value)


def tensors_in(*values: Any) -> list[Tensor]:
    """The tensors among the leaves of `values`."""
    # This sees the arguments of every intercepted call, so the usual kinds come first.
    found = []
    for value in values:
        if type(value) in _ATOMS:
            continue
        if isinstance(value, Tensor):
            found.append(value)
        else:
            found += tensors_in(*(value if type(value) in _SEQUENCES else items_of(value).values()))
    return found
