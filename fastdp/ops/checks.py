"""Argument checks. Kernels work on raw pointers, so nothing may reach them without these."""

import math
from collections.abc import Iterable, Sequence
from operator import attrgetter
from typing import TypeVar

import torch
from torch import Tensor

from fastdp._torch_compat.tensors import FakeTensor
from fastdp.kernels.numerics import wide

Shapes = TypeVar("Shapes")
FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
shape_of = attrgetter("shape")
# All that `dense` reads.
kind_of = attrgetter("dtype", "layout", "is_nested", "device")


def has_data(tensor: Tensor) -> bool:
    # `isinstance` would be a Python call.
    is_fake = type(tensor) is not Tensor and isinstance(tensor, FakeTensor)
    return not (is_fake or tensor.is_meta) and tensor.numel() > 0


def dense(name: str, tensor: Tensor, like: Tensor, dtypes: Sequence[torch.dtype] = FLOATS) -> None:
    """An ordinary tensor of one of `dtypes`, on the device of `like`."""
    if tensor.dtype not in dtypes:
        raise TypeError(
            f"{name} must have dtype {' or '.join(map(str, dtypes))}, not {tensor.dtype}"
        )
    if tensor.layout is not torch.strided or tensor.is_nested:
        raise TypeError(f"{name} must be a dense tensor, not a sparse or nested one")
    if tensor is not like and tensor.device != like.device:
        raise ValueError(f"{name} is on device {tensor.device}, the others on {like.device}")


def kinds(tensors: Iterable[Tensor]) -> Iterable[Tensor]:
    """One of `tensors` for each kind that `dense` tells apart. It has no loop in Python."""
    tensors = list(tensors)
    return dict(zip(map(kind_of, tensors), tensors, strict=True)).values()


def distinct(shapes: Iterable[Shapes], like: Tensor) -> Iterable[Shapes]:
    """Leaves out the repeats, unless `like` is fake: symbolic sizes have no hash."""
    return set(shapes) if type(like) is Tensor else shapes


def all_dense(
    name: str, tensors: Iterable[Tensor], like: Tensor, dtypes: Sequence[torch.dtype] = FLOATS
) -> None:
    for tensor in kinds(tensors):
        dense(name, tensor, like, dtypes)


def mixable(tensor: Tensor) -> Sequence[torch.dtype]:
    """Autocast mixes fp32 with 16 bits, but never with float64."""
    return FLOATS[3:] if tensor.dtype == torch.float64 else FLOATS[:3]


def axes(name: str, tensor: Tensor, *names: str) -> None:
    if tensor.dim() != len(names):
        raise ValueError(f"{name} must have shape [{', '.join(names)}], not {list(tensor.shape)}")


def shape(name: str, tensor: Tensor, expected: Sequence[int]) -> None:
    if tensor.shape != tuple(expected):
        raise ValueError(f"{name} must have shape {list(expected)}, not {list(tensor.shape)}")


def factors(tensor: Tensor, data: Tensor, entries: int | None = None) -> None:
    """They are `[B]`. Given the `entries` of a list, they may be `[B, entries]` too."""
    dense("factors", tensor, data, (wide(data.dtype),))
    each = () if entries is None or tensor.dim() != 2 else (entries,)
    shape("factors", tensor, (data.shape[0], *each))


def writable(name: str, tensor: Tensor) -> None:
    if tensor.requires_grad and torch.is_grad_enabled():
        raise ValueError(
            f"{name} requires grad and cannot be written in place: use torch.no_grad()"
        )
    if tensor.is_contiguous():
        return
    reach = 0
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1 and stride <= reach:
            raise ValueError(f"{name} has elements that share memory, as after expand(): clone it")
        reach += (size - 1) * stride


def apart(name: str, tensors: Sequence[Tensor]) -> None:
    """Threads write the tensors of a list at the same time, so none may appear twice."""
    plain = set(map(type, tensors)) <= {Tensor}
    if plain and len(set(map(Tensor.data_ptr, tensors))) == len(tensors):
        return
    addresses = [(tensor.device, tensor.data_ptr()) for tensor in tensors if has_data(tensor)]
    if len(set(addresses)) < len(addresses):
        raise ValueError(f"{name} holds the same memory twice")


def accumulator(name: str, out: Tensor, data: Tensor, expected: Sequence[int]) -> None:
    """Sums are held in fp32 (float64 for float64 data): 16 bits would lose small samples."""
    dense(name, out, data, (wide(data.dtype),))
    shape(name, out, expected)
    writable(name, out)


def positive(name: str, value: float, *, or_zero: bool = False) -> float:
    if isinstance(value, bool) or not hasattr(value, "__float__"):
        raise TypeError(f"{name} must be a number, not {type(value).__name__}")
    if not math.isfinite(value) or value < 0 or (value == 0 and not or_zero):
        least = "zero or more" if or_zero else "above zero"
        raise ValueError(f"{name} must be finite and {least}, not {value}")
    return float(value)


def zeros(data: Tensor, *size: int) -> Tensor:
    """What an op gives for empty data, and the shape and dtype of its result in any case."""
    return data.new_zeros(size, dtype=wide(data.dtype))
