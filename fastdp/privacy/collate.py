"""Gives any collate function an empty batch, with the fields and dtypes of a full one."""

import copy
import numbers
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any

import numpy as np
from torch import Tensor

from fastdp._containers import items_of, with_items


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


class CollateWithEmpty:
    """Calls `collate`, or for no records builds an empty batch from the dataset's first one."""

    def __init__(self, collate: Callable[[Any], Any], dataset: Any) -> None:
        self.collate, self.dataset = collate, dataset

    def __call__(self, records: Any) -> Any:
        if len(records):
            return self.collate(records)
        fetch_many = getattr(self.dataset, "__getitems__", None)
        record = fetch_many([0])[0] if fetch_many else self.dataset[0]
        # Copies, since a collate function may change its records.
        two, three = (self.collate([copy.deepcopy(record) for _ in range(n)]) for n in (2, 3))
        return _emptied(two, three)
