"""Matrices whose rows start on 16-byte boundaries, as TMA and tensor cores' fast loads need."""

import functools
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

BYTES = 16


def padded_width(width: int, itemsize: int = 2) -> int:
    return width + -width % (BYTES // itemsize)


@functools.lru_cache(1024)
def _padded_extent(shape: Sequence[int], strides: Sequence[int], itemsize: int) -> int | None:
    """None if such rows are not aligned. Else how far they reach with their padding, if any."""
    *leading, width = shape
    if strides[-1] != 1 and width > 1:
        return None
    end = padded_width(width, itemsize)
    for size, stride in zip(leading, strides, strict=False):
        if size > 1 and (stride < width or stride * itemsize % BYTES):
            return None
        end += (size - 1) * stride
    return end if width * itemsize % BYTES else 0


def is_aligned(rows: Tensor) -> bool:
    """Whether each row is contiguous, starts on a boundary, and can be read up to the next one."""
    end = _padded_extent(rows.shape, rows.stride(), rows.itemsize)
    if end is None or rows.data_ptr() % BYTES:
        return False
    return (
        not end
        or (int(rows.storage_offset()) + end) * rows.itemsize <= rows.untyped_storage().nbytes()
    )


def zero_padded(rows: Tensor, axis: int = -1) -> Tensor:
    """Returns a contiguous copy in which `axis` is padded with zeros to a multiple of 16 bytes."""
    size, later_axes = rows.shape[axis], rows.dim() - 1 - axis % rows.dim()
    missing = padded_width(size, rows.itemsize) - size
    if not missing:
        return rows.clone(memory_format=torch.contiguous_format)
    return F.pad(rows, (0, 0) * later_axes + (0, missing)).contiguous()


def aligned(rows: Tensor) -> Tensor:
    """The same values in aligned rows: `rows` itself, or a view of a padded copy."""
    return rows if is_aligned(rows) else zero_padded(rows)[..., : rows.shape[-1]]


def with_padding(rows: Tensor) -> Tensor:
    """Returns a view of aligned rows that includes their padding, which may hold any values."""
    *leading, width = rows.shape
    shape = (*leading, padded_width(width, rows.itemsize))
    return rows.as_strided(shape, (*rows.stride()[:-1], 1))
