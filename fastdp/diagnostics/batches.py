"""Takes a user's batch apart by sample, whatever containers it comes in."""

import copy
import dataclasses
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor


class Field(NamedTuple):
    """A tensor, an array or a list with one entry per sample along `axis`."""

    name: str
    value: Any
    axis: int

    def take(self, indices: list[int]) -> Any:
        if isinstance(self.value, Tensor):
            index = torch.tensor(indices, device=self.value.device)
            return self.value.index_select(self.axis, index)
        if isinstance(self.value, np.ndarray):
            return self.value.take(indices, self.axis)
        return type(self.value)(self.value[i] for i in indices)


def _items(value: Any) -> list[tuple[Any, Any]]:
    if isinstance(value, Mapping):
        return list(value.items())
    if isinstance(value, list | tuple):
        return list(enumerate(value))
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return [(field.name, getattr(value, field.name)) for field in dataclasses.fields(value)]
    return []


def _rebuilt(container: Any, items: dict[Any, Any]) -> Any:
    kind = type(container)
    if isinstance(container, list | tuple):
        return getattr(kind, "_make", kind)(items.values())
    if isinstance(container, Mapping) and not isinstance(container, MutableMapping):
        return kind(items)
    container = copy.copy(container)
    for key, item in items.items():
        if isinstance(container, MutableMapping):
            container[key] = item
        else:
            object.__setattr__(container, key, item)
    return container


def fresh(batch: Any, dtype: torch.dtype) -> Any:
    """A copy that the loss function may change, with its floating-point tensors in `dtype`."""
    if isinstance(batch, Tensor):
        clone = batch.detach().to(dtype if batch.is_floating_point() else batch.dtype, copy=True)
        return clone.requires_grad_(batch.requires_grad)
    if items := _items(batch):
        return _rebuilt(batch, {key: fresh(item, dtype) for key, item in items})
    return batch.copy() if isinstance(batch, np.ndarray) else batch


class Batch:
    """`axes` is the batch axis, None for what all samples share, or a container of such."""

    def __init__(self, data: Any, samples: int, axes: Any) -> None:
        self.data, self.samples, self._axes = data, samples, axes
        self.fields: list[Field] = []
        self.map(self.fields.append, rebuild=False)
        if not self.fields:
            raise ValueError(
                f"losses_fn returned {samples} losses, but no field of the batch has {samples} "
                f"entries along batch_dim={axes!r}"
            )

    def take(self, indices: list[int]) -> Any:
        return self.map(lambda field: field.take(indices))

    def replace(self, name: str, value: Any) -> Any:
        return self.map(lambda field: value if field.name == name else field.value)

    def map(self, function: Callable[[Field], Any], *, rebuild: bool = True) -> Any:
        def visit(name: str, value: Any, axes: Any) -> Any:
            if axes is None:
                return value
            items = _items(value)
            if isinstance(axes, int) and not isinstance(axes, bool):
                if self._has_axis(value, axes):
                    return function(Field(name, value, axes % value.ndim))
                if self._lists_samples(value, axes):
                    return function(Field(name, value, 0))
                by_key = {key: axes for key, _ in items}
            else:
                by_key = dict(_items(axes))
                if not by_key or not by_key.keys() <= dict(items).keys():
                    raise ValueError(f"batch_dim has {axes!r} for {name}, which does not fit it")
            parts = {key: visit(f"{name}[{key!r}]", x, by_key.get(key, 0)) for key, x in items}
            return _rebuilt(value, parts) if parts and rebuild else value

        return visit("batch", self.data, self._axes)

    def _has_axis(self, value: Any, axis: int) -> bool:
        if not isinstance(value, Tensor | np.ndarray):
            return False
        return -value.ndim <= axis < value.ndim and value.shape[axis] == self.samples

    def _lists_samples(self, value: Any, axis: int) -> bool:
        """Tells two samples from a pair of fields, such as a DataLoader's `[x, y]`."""
        if type(value) not in (list, tuple) or len(value) != self.samples:
            return False
        if isinstance(value, tuple):
            return all(isinstance(item, str | bytes) for item in value)
        tensors = [leaf for leaf in _leaves(value) if isinstance(leaf, Tensor)]
        return not (tensors and all(self._has_axis(tensor, axis) for tensor in tensors))


def _leaves(value: Any) -> Iterator[Any]:
    items = _items(value)
    if not items:
        yield value
    for _, item in items:
        yield from _leaves(item)
