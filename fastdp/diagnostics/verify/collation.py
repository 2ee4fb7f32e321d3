"""Collates chosen records of a dataset, alone and together."""

import copy
import enum
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset

from fastdp._containers import items_of, map_leaves, tensors_in
from fastdp.diagnostics.verify.replica import same


class Chance(enum.Enum):
    """What a collate function draws anew each time."""

    NOTHING, VALUES, SHAPES = range(3)


def _contents(value: Any, depth: int = 5) -> tuple[list[Tensor], list[int]]:
    """The tensors in a batch of any class, and the lengths of its texts, arrays and lists."""
    if isinstance(value, Tensor):
        return [value], []
    if isinstance(value, np.ndarray):
        return [], [value[:1].size if value.ndim else 0]
    is_numbers = isinstance(value, list) and value and isinstance(value[0], int | float)
    if is_numbers or isinstance(value, str | bytes):
        return [], [len(value)]
    tensors, lengths = [], []
    for item in items_of(value, any_object=True).values() if depth else ():
        own_tensors, own_lengths = _contents(item, depth - 1)
        tensors += own_tensors
        lengths += own_lengths
    return tensors, lengths


def widths(batch: Any) -> list[int]:
    """The length of a batch's longest text, and the size of all axes but its tensors' first."""
    tensors, lengths = _contents(batch)
    return [max(lengths, default=0), *(size for tensor in tensors for size in tensor.shape[1:])]


def _row_cut_to(tensor: Tensor, row: int, shape: torch.Size, from_left: bool) -> Tensor | None:
    """One row of a batch, cut down to `shape`. None unless all that is cut off is one value."""
    if tensor.dim() != len(shape) or shape[:1] != (1,):
        return tensor if tensor.shape == shape else None
    part = tensor[row : row + 1]
    for axis, (size, kept) in enumerate(zip(part.shape, shape, strict=True)):
        if kept > size:
            return None
        first, second = part.split([size - kept, kept] if from_left else [kept, size - kept], axis)
        padding, part = (first, second) if from_left else (second, first)
        if padding.numel() and not (padding == padding.flatten()[0]).all():
            return None
    return part.contiguous()


def _cropped(together: Any, row: int, alone: Any) -> Any:
    """`alone` with the values that its record has in `together`, or None if they cannot be told."""
    wide, narrow = tensors_in(together), tensors_in(alone)
    candidates = []
    for from_left in (False, True) if len(wide) == len(narrow) else ():
        cuts = [_row_cut_to(x, row, y.shape, from_left) for x, y in zip(wide, narrow, strict=True)]
        if len(rows := [cut for cut in cuts if cut is not None]) == len(cuts):
            candidates.append(rows)
    if not candidates:
        return None

    def agreement(rows: list[Tensor]) -> int:
        return sum(int((x == y).sum()) for x, y in zip(rows, narrow, strict=True))

    best = iter(max(candidates, key=agreement))
    return map_leaves(lambda leaf: next(best) if isinstance(leaf, Tensor) else leaf, alone)


class Records:
    """A dataset with its collate function."""

    def __init__(self, dataset: Any, collate: Callable[[Any], Any]) -> None:
        self._dataset, self._collate = dataset, collate
        # A dataset may augment a record anew each time, so those that are compared are read once.
        self._held: dict[int, Any] = {}

    @classmethod
    def of(cls, loader: DataLoader, most: int) -> "Records":
        """The loader's records. From an iterable dataset, only the first `most` are read."""
        if loader.batch_sampler is None:
            raise ValueError(
                "The DataLoader has batch_size=None, so its records cannot be collated one by one. "
                "Give it a batch_size, or pass one of its batches instead."
            )
        dataset: Any = loader.dataset
        if isinstance(dataset, IterableDataset):
            dataset = list(itertools.islice(dataset, most))
        return cls(dataset, loader.collate_fn)

    def _read(self, indices: Sequence[int]) -> Any:
        if fetch := getattr(self._dataset, "__getitems__", None):
            return fetch(list(indices))
        return [self._dataset[index] for index in indices]

    def collated(self, indices: Sequence[int]) -> Any:
        for index in indices:
            if index not in self._held:
                self._held[index] = self._read([index])
        held = [self._held[index] for index in indices]
        if not all(type(one) is list and len(one) == 1 for one in held):
            return self._collate(self._read(indices))  # The dataset collates them itself.
        return self._collate([copy.deepcopy(record) for (record,) in held])

    def spread(self, most: int) -> list[int]:
        """The indices of up to `most` records, from all over the dataset."""
        count, size = min(most, len(self._dataset)), len(self._dataset)
        return [place * (size - 1) // max(count - 1, 1) for place in range(count)]

    def telling(self, indices: Sequence[int]) -> list[tuple[int, int]]:
        """Pairs of a narrow and a wide record among these, so that every axis is padded in one."""
        sizes = {}
        for index in indices:
            tensors, lengths = _contents(self._collate(self._read([index])))
            sizes[index] = [sum(lengths), *(tensor.numel() for tensor in tensors)]
        fields = range(min(map(len, sizes.values()), default=0))
        orders = [sorted(sizes, key=lambda index: sizes[index][field]) for field in fields]
        pairs = [(order[0], order[-1]) for order in orders]
        pairs = [pair for pair in pairs if sizes[pair[0]] != sizes[pair[1]]][:3]
        if len(sizes) > 1:
            by_total = sorted(sizes, key=lambda index: sum(sizes[index]))
            pairs += [(by_total[place], by_total[-1]) for place in (0, (len(sizes) - 1) // 2)]
        return list(dict.fromkeys(pairs))

    def chance(self, indices: Sequence[int], repeats: int) -> Chance:
        """What differs when these records are collated alone that many times."""
        found = Chance.NOTHING
        for index in indices:
            first = _contents(self.collated([index]))[0]
            for other in (_contents(self.collated([index]))[0] for _ in range(repeats)):
                if [x.shape for x in first] != [x.shape for x in other]:
                    return Chance.SHAPES
                found = found if all(map(same, first, other)) else Chance.VALUES
        return found

    def together_and_alone(self, pair: Sequence[int], chance: Chance) -> list[Any] | None:
        """The batch of both records, and then that of each. None if their values would differ."""
        together, alone = self.collated(pair), [self.collated([index]) for index in pair]
        if chance is Chance.NOTHING:
            return [together, *alone]
        if chance is Chance.SHAPES or not tensors_in(together):
            return None
        alone = [_cropped(together, row, batch) for row, batch in enumerate(alone)]
        return None if any(batch is None for batch in alone) else [together, *alone]
