"""Converts tensors to the addresses and numbers that the compiled module takes."""

from collections.abc import Sequence
from operator import attrgetter

import torch
from torch import Tensor

from fastdp._torch_compat.runtime import raw_stream

# The values of `DType` in csrc/common/dtypes.h.
DTYPES = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2}
_shape_of = attrgetter("shape")


def target(tensor: Tensor) -> tuple[int, int, int]:
    """Where a kernel on `tensor` runs: the CUDA device or -1, its stream, and the CPU threads."""
    if tensor.is_cpu:
        return -1, 0, torch.get_num_threads()
    device = tensor.get_device()
    return device, raw_stream(device), 0


def data(tensor: Tensor) -> tuple[int, int]:
    return tensor.data_ptr(), DTYPES[tensor.dtype]


def rows(tensor: Tensor) -> tuple[int, int, Sequence[int], Sequence[int]]:
    return tensor.data_ptr(), DTYPES[tensor.dtype], tensor.shape, tensor.stride()


def all_rows(tensors: Sequence[Tensor]) -> list[tuple[int, int, Sequence[int], Sequence[int]]]:
    """`rows` of tensors that share a dtype, with no loop in Python."""
    dtypes = [DTYPES[tensors[0].dtype]] * len(tensors)
    forms = map(_shape_of, tensors), map(Tensor.stride, tensors)
    return list(zip(map(Tensor.data_ptr, tensors), dtypes, *forms, strict=True))


def addresses(tensors: Sequence[Tensor]) -> list[int]:
    """Returns raw addresses. Keep `tensors` alive until the kernel has been run or queued."""
    return list(map(Tensor.data_ptr, tensors))


def new_floats(like: Tensor, *shape: int) -> Tensor:
    # Torch reads sizes twice as fast one by one as from a tuple, and a dtype slowly.
    if shape and like.dtype is torch.float32:
        return like.new_empty(*shape)
    return like.new_empty(shape, dtype=torch.float32)
