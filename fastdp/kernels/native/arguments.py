"""Converts tensors to the addresses and numbers that the compiled module takes."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fastdp._torch_compat.runtime import raw_stream

# The values of `DType` in csrc/common/dtypes.h.
DTYPES = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2}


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


def addresses(tensors: list[Tensor]) -> list[int]:
    """Returns raw addresses. Keep `tensors` alive until the kernel has been run or queued."""
    return [tensor.data_ptr() for tensor in tensors]


def new_floats(like: Tensor, *shape: int) -> Tensor:
    return like.new_empty(shape, dtype=torch.float32)
