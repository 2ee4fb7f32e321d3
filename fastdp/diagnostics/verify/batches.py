"""Takes a user's batch apart by sample, whatever containers it comes in."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fastdp._containers import items_of, leaves_of, map_leaves, with_items


class Field(NamedTuple):
    """A tensor, an array or a list with one entry per sample along `axis`."""

    name: str
    value: Any
    axis: int
    # If it has one entry for each packed row instead: their samples, in its leading shape.
    owners: Tensor | None = None

    def take(self, indices: list[int]) -> Any:
        if isinstance(self.value, Tensor):
            index = torch.tensor(indices, device=self.value.device)
            return self.value.index_select(self.axis, index)
        if isinstance(self.value, np.ndarray):
            return self.value.take(indices, self.axis)
        return type(self.value)(self.value[i] for i in indices)


def fresh(batch: Any, dtype: torch.dtype) -> Any:
    """A copy that the loss function may change, with its floating-point tensors in `dtype`."""

    def copied(leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            clone = leaf.detach().to(dtype if leaf.is_floating_point() else leaf.dtype, copy=True)
            return clone.requires_grad_(leaf.requires_grad)
        return leaf.copy() if isinstance(leaf, np.ndarray) else leaf

    return map_leaves(copied, batch)


class Batch:
    """A user's batch, whose samples can be selected and replaced.

    `axes` is the batch axis, None for what all samples share, or a container of such. A packed
    batch has `owners`, and cannot be taken apart.
    """

    def __init__(self, data: Any, samples: int, axes: Any, owners: Tensor | None = None) -> None:
        self.data, self.samples, self._axes, self.owners = data, samples, axes, owners
        self.fields: list[Field] = []
        self.map(self.fields.append, rebuild=False)
        if owners is not None and all(field.owners is None for field in self.fields):
            raise ValueError(
                f"owners has shape {list(owners.shape)}, but no field of the batch starts with it"
            )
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
            items = items_of(value)
            if isinstance(axes, int) and not isinstance(axes, bool):
                if (owners := self._owners_of(value)) is not None:
                    return function(Field(name, value, 0, owners))
                if self._has_axis(value, axes):
                    return function(Field(name, value, axes % value.ndim))
                if self._lists_samples(value, axes):
                    return function(Field(name, value, 0))
                by_key = dict.fromkeys(items, axes)
            else:
                by_key = items_of(axes)
                if not by_key or not by_key.keys() <= items.keys():
                    raise ValueError(f"batch_dim has {axes!r} for {name}, which does not fit it")
            parts = {
                key: visit(f"{name}[{key!r}]", x, by_key.get(key, 0)) for key, x in items.items()
            }
            return with_items(value, parts) if parts and rebuild else value

        return visit("batch", self.data, self._axes)

    def _owners_of(self, value: Any) -> Tensor | None:
        if self.owners is None or not isinstance(value, Tensor):
            return None
        rows = self.owners.numel()
        shapes = (self.owners.shape, (1, rows), (rows,))
        shape = next((shape for shape in shapes if value.shape[: len(shape)] == shape), None)
        return None if shape is None else self.owners.reshape(shape).long().cpu()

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
        tensors = [leaf for leaf in leaves_of(value) if isinstance(leaf, Tensor)]
        if any(self._owners_of(tensor) is not None for tensor in tensors):
            return False
        return not (tensors and all(self._has_axis(tensor, axis) for tensor in tensors))
