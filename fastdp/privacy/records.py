"""Checks that a dataset's items can be sampled, and that no record is among them twice."""

from typing import Any

import numpy as np
from torch.utils.data import ConcatDataset, IterableDataset, Subset

from fastdp.errors import FastDPError


def _sources(dataset: Any, offsets: dict[int, int], sizes: list[int]) -> np.ndarray:
    """Numbers each item by its place in the underlying datasets, which are laid end to end."""
    if isinstance(dataset, Subset) and hasattr(dataset.dataset, "__len__"):
        return _sources(dataset.dataset, offsets, sizes)[np.asarray(dataset.indices, np.int64)]
    if isinstance(dataset, ConcatDataset):
        return np.concatenate([_sources(part, offsets, sizes) for part in dataset.datasets])
    if id(dataset) not in offsets:
        offsets[id(dataset)] = sum(sizes)
        sizes.append(len(dataset))
    return offsets[id(dataset)] + np.arange(len(dataset))


def count_records(dataset: Any) -> int:
    """Returns the dataset's size, or refuses it."""
    if isinstance(dataset, IterableDataset) or not hasattr(dataset, "__len__"):
        raise FastDPError(
            f"{type(dataset).__name__} cannot be sampled, as its records cannot be picked by "
            "index. Use a dataset with __getitem__ and __len__."
        )
    if not len(dataset):
        raise ValueError("The dataset is empty")
    if isinstance(dataset, Subset | ConcatDataset):
        most = np.unique(_sources(dataset, {}, []), return_counts=True)[1].max()
        if most > 1:
            raise FastDPError(
                f"The {type(dataset).__name__} holds a record {most} times, so that record could "
                f"add {most} times the bound to one step. List each record once, and put any "
                "weights in the loss."
            )
    return len(dataset)
