"""Gives any collate function an empty batch, and checks that it keeps records in order."""

import copy
import itertools
import numbers
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any

import numpy as np
from torch import Tensor

from fastdp._containers import items_of, leaves_of, with_items
from fastdp.errors import FastDPError

_PAIRS_TRIED = 16


def _emptied(two: Any, three: Any) -> Any:
    """Empties the batch axes of `two`, a batch of two copies of a record.

    They are the axes on which it differs from `three`, a batch of three copies.
    """
    if two is three or type(two) is not type(three):
        return two
    if isinstance(two, Tensor | np.ndarray):
        sizes = zip(two.shape, three.shape, strict=True)
        if two.shape == three.shape:
            return two
        return two[tuple(slice(None if a == b else 0) for a, b in sizes)]
    if isinstance(two, numbers.Integral):
        return two if two == three else 0  # A count of samples or tokens.
    if isinstance(two, list | tuple) and len(two) != len(three):
        return type(two)()
    own, others = items_of(two, any_object=True), items_of(three, any_object=True)
    fields = {key: _emptied(item, others.get(key, item)) for key, item in own.items()}
    if isinstance(two, Mapping) and not isinstance(two, MutableMapping):
        return fields
    return with_items(two, fields, in_place=True) if fields else two


def _record(dataset: Any, index: int) -> Any:
    fetch_many = getattr(dataset, "__getitems__", None)
    return fetch_many([index])[0] if fetch_many else dataset[index]


def _contents(batch: Any) -> list[Any]:
    """The values in a batch, in a form that can be compared."""
    fields = items_of(batch, any_object=True) or batch
    kinds = Tensor | np.ndarray | str | bytes | numbers.Number
    leaves = (leaf for leaf in leaves_of(fields) if isinstance(leaf, kinds))
    return [
        repr(leaf.tolist() if isinstance(leaf, Tensor | np.ndarray) else leaf) for leaf in leaves
    ]


def check_keeps_order(collate: Callable[[Any], Any], dataset: Any) -> None:
    """Refuses a function that gives two different records the same batch in either order."""

    def batch_of(*records: Any) -> list[Any]:
        return _contents(collate([copy.deepcopy(record) for record in records]))

    places = np.unique(np.linspace(0, len(dataset) - 1, _PAIRS_TRIED + 1, dtype=np.int64))
    for a, b in itertools.pairwise(_record(dataset, index) for index in places.tolist()):
        if batch_of(a, b) == batch_of(b, a) and batch_of(a, a) != batch_of(b, b):
            raise FastDPError(
                "The collate function reorders the records, as sorting them by length does, so "
                "their losses could not be matched with their units. Keep them in the order "
                "given, and pack sequences with enforce_sorted=False."
            )


class CollateWithEmpty:
    """Calls `collate`, or for no records builds an empty batch from the dataset's first one."""

    def __init__(self, collate: Callable[[Any], Any], dataset: Any) -> None:
        self.collate, self.dataset = collate, dataset

    def __call__(self, records: Any) -> Any:
        if len(records):
            return self.collate(records)
        record = _record(self.dataset, 0)
        # Copies, since a collate function may change its records.
        two, three = (self.collate([copy.deepcopy(record) for _ in range(n)]) for n in (2, 3))
        return _emptied(two, three)
