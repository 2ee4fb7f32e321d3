"""Small kernels with one fault each, for the compile check to find. They are never run."""

import torch
import triton
import triton.language as tl

from fastdp.kernels.triton.launch import Launch

TILE = tl.constexpr(64)


@triton.jit
def product(x, y, out, T, stride, PRINTS: tl.constexpr, LOOPS: tl.constexpr):
    """xᵀy for `[T, TILE]` operands. The call that prints makes ptxas serialise every wgmma."""
    places = tl.arange(0, TILE)
    total = tl.zeros((TILE, TILE), tl.float32)
    for step in range(tl.maximum(T // TILE, 1) if LOOPS else 1):
        rows = (step * TILE + places) * stride
        left = tl.load(x + rows[None, :] + places[:, None])
        total = tl.dot(left, tl.load(y + rows[:, None] + places[None, :]), total)
    if PRINTS:
        tl.device_print("T", T)
    tl.store(out + places[:, None] * TILE + places[None, :], total)


@triton.jit
def column_sums(x, out, T, stride):
    columns = tl.arange(0, 1024)
    total = tl.zeros((1024,), tl.float32)
    for row in range(T):
        total += tl.load(x + row * stride + columns).to(tl.float32)
    tl.store(out + columns, total)


def _meta(dtype):
    return torch.empty(0, dtype=dtype, device="meta")


def product_launch(stride=64, **changes):
    """Without arguments, it has no fault."""
    args = (_meta(torch.bfloat16), _meta(torch.bfloat16), _meta(torch.float), 1024, stride)
    options = {"PRINTS": False, "LOOPS": True, "num_stages": 3, "maxnreg": 255} | changes
    return Launch("faulty_kernels.product", 1, args, options)


def sums_launch(stride):
    args = (_meta(torch.bfloat16), _meta(torch.float), 1024, stride)
    return Launch("faulty_kernels.column_sums", 1, args, {})
