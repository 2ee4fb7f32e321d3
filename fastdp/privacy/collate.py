"""Gives any collate function an empty batch, with the fields and dtypes of a full one."""

import copy
import numbers
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any

import numpy as np
from torch import Tensor


def _emptied(two: Any, three: Any) -> Any:
    """What differs between the batches of two and of three copies of a record is a batch axis."""
    if two is three or type(two) is not type(three):
        return two
    if isinstance(two, Tensor | np.ndarray):
        sizes = zip(two.shape, three.shape, strict=True)
        if two.shape == three.shape:
            return two
        return two[tuple(slice(None if a == b else 0) for a, b in sizes)]
    if isinstance(two, Mapping):
        fields = {key: _emptied(value, three[key]) for key, value in two.items()}
        if not isinstance(two, MutableMapping):
            return fields
        for key, value in fields.items():
            two[key] = value
        return two
    if isinstance(two, list | tuple):
        items = list(map(_emptied, two, three)) if len(two) == len(three) else []
        return type(two)(*items) if hasattr(two, "_fields") else type(two)(items)
    if isinstance(two, numbers.Integral):
        return two if two == three else 0  # A count of samples or tokens.
    if not isinstance(two, type) and not callable(two):
        slots = (name for kind in type(two).__mro__ for name in getattr(kind, "__slots__", ()))
        for name in (*getattr(two, "__dict__", ()), *slots):
            if not name.startswith("__") and hasattr(two, name) and hasattr(three, name):
                object.__setattr__(two, name, _emptied(getattr(two, name), getattr(three, name)))
    return two


class CollateWithEmpty:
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
