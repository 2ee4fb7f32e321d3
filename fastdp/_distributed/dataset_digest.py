"""Tells whether ranks hold a dataset in the same order, as far as that can be seen cheaply."""

import hashlib
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import ConcatDataset, Subset, TensorDataset

from fastdp._distributed.collectives import digest

# Of a tensor or a list, this many evenly spaced items are read.
_ITEMS = 64
_DEPTH = 16


def records_digest(dataset: Any) -> int:
    """Hashes a sample of the stored records. It calls no `__getitem__`, which may augment them."""
    return digest(_outline(dataset, _DEPTH))


def _outline(value: Any, depth: int) -> Any:
    """What is hashed of `value`. It is None for what may read differently in another process."""
    if not depth:
        return None
    depth -= 1
    if isinstance(value, Subset):
        return _hashed(torch.as_tensor(value.indices).long()), _outline(value.dataset, depth)
    if isinstance(value, ConcatDataset):
        return value.cumulative_sizes, [_outline(part, depth) for part in value.datasets]
    if isinstance(value, TensorDataset):
        return [_outline(tensor, depth) for tensor in value.tensors]
    if type(value) is Tensor and _is_dense(value):
        rows = torch.atleast_1d(value.detach())
        return _hashed(rows[_spaced(len(rows))])
    if type(value) in (np.ndarray, np.memmap) and not value.dtype.hasobject:
        array = np.atleast_1d(value)
        return hashlib.sha256(array[_spaced(len(array))].tobytes()).digest()
    if type(value) in (list, tuple):
        return len(value), [_outline(value[i], depth) for i in _spaced(len(value))]
    if type(value) is dict and all(isinstance(key, str) for key in value):
        return [(key, _outline(value[key], depth)) for key in sorted(value)]
    return value if type(value) in (str, bytes, int, float, bool) else None


def _spaced(length: int) -> list[int]:
    return np.linspace(0, length - 1, min(length, _ITEMS), dtype=np.int64).tolist()


def _is_dense(tensor: Tensor) -> bool:
    special = tensor.is_nested or tensor.is_quantized or tensor.is_meta
    return tensor.layout == torch.strided and not special


def _hashed(tensor: Tensor) -> bytes:
    flat = torch.empty(tensor.numel(), dtype=tensor.dtype, device="cpu").copy_(tensor.flatten())
    return hashlib.sha256(flat.view(torch.uint8).numpy().data).digest()
