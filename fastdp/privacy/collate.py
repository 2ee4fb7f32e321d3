"""Gives any collate function an empty batch, and checks that it keeps records in order."""

import contextlib
import copy
import itertools
import numbers
import random
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from fastdp._containers import items_of, with_items
from fastdp.errors import FastDPError

_PAIRS_TRIED = 16
_PLAIN = (str, bytes, numbers.Number)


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


def _fields(batch: Any) -> list[str]:
    """The parts of a batch that may have an entry for each record, in a form to compare."""
    if isinstance(batch, Tensor | np.ndarray):
        return [repr(batch.tolist())] if batch.ndim else []
    items = list(items_of(batch, any_object=True).values())
    if isinstance(batch, list | tuple) and all(isinstance(one, _PLAIN) for one in items):
        return [repr(items)]
    found = [field for item in items for field in _fields(item)]
    # Its data is sorted, and its indices undo that.
    return [repr(found)] if isinstance(batch, PackedSequence) else found


@contextlib.contextmanager
def _same_draws() -> Iterator[None]:
    """Leaves the global generators as they were, so that each such block gets the same numbers."""
    states = random.getstate(), np.random.get_state()
    with torch.random.fork_rng(devices=[]):
        try:
            yield
        finally:
            random.setstate(states[0])
            np.random.set_state(states[1])


def check_keeps_order(collate: Callable[[Any], Any], dataset: Any) -> None:
    """Refuses a function that fills some field alike for two different records in either order."""

    def fields_of(records: tuple[Any, Any]) -> list[str]:
        with _same_draws():
            return _fields(collate([copy.deepcopy(record) for record in records]))

    if getattr(collate, "names_its_records", False):
        return
    places = np.unique(np.linspace(0, len(dataset) - 1, _PAIRS_TRIED + 1, dtype=np.int64))
    for pair in itertools.pairwise(_record(dataset, index) for index in places.tolist()):
        fields = zip(*map(fields_of, itertools.product(pair, repeat=2)), strict=False)
        if any(ab == ba and aa != bb for aa, ab, ba, bb in fields):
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
