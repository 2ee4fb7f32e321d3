# ruff: noqa: ANN001, ANN201
# mypy: ignore-errors
"""Finds a program's tensor in the table that `tensor_table` builds."""

import triton
import triton.language as tl


@triton.jit
def entry_at(table, index, FIELDS: tl.constexpr):
    """Where the entry of tensor `index` starts, and the number of its first piece."""
    row = table + index * (1 + FIELDS)
    return row + 1, tl.load(row)


@triton.jit
def find_entry(table, tensors, FIELDS: tl.constexpr, piece):
    """The entry of the tensor that owns `piece`, and which of that tensor's pieces it is."""
    low, high = 0, tensors
    while high - low > 1:
        middle = (low + high) // 2
        _, start = entry_at(table, middle, FIELDS)
        low, high = tl.where(start <= piece, middle, low), tl.where(start <= piece, high, middle)
    entry, first = entry_at(table, low, FIELDS)
    return entry, piece - first


@triton.jit
def pointer(field, like):
    """The address in `field`, as a pointer of the same type as `like`."""
    return tl.load(field).to(like.dtype)


@triton.jit
def aligned_pointer(field, like):
    """`pointer`, for an address that is a multiple of 16. Without the hint, loads are scalar."""
    return tl.multiple_of(tl.load(field).to(like.dtype), 16)


@triton.jit
def aligned_count(field):
    """Loads a stride or a size, and tells the compiler that it is a multiple of 8."""
    return tl.multiple_of(tl.load(field), 8)
