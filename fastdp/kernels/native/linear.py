"""The ghost norm, on a GPU for short sequences only, and the clipped sum on a CPU."""

import torch
from torch import Tensor

from fastdp.kernels.native import arguments, panels
from fastdp.kernels.native.arguments import DTYPES, new_floats, rows
from fastdp.kernels.native.extension import compiled
from fastdp.kernels.pages import with_huge_pages

# The largest T for any dtype and strides. On a GPU the whole Gram must fit a thread's registers.
MAX_CPU_ROWS, MAX_CUDA_ROWS = 16, 8
# Beyond this, the tiled kernel would add more terms in sequence than the other kernels do.
MAX_TILED_WIDTH = 180_000


def accepts_ghost(a: Tensor, g: Tensor) -> bool:
    longest = MAX_CPU_ROWS if a.is_cpu else MAX_CUDA_ROWS
    if a.shape[1] <= longest:
        return a.dtype in DTYPES and g.dtype is a.dtype
    return a.is_cpu and all(
        x.dtype is torch.float32 and x.stride(2) == 1 and x.shape[2] <= MAX_TILED_WIDTH
        for x in (a, g)
    )


def linear_ghost_norms(a: Tensor, g: Tensor) -> Tensor:
    norms = new_floats(a, a.shape[0])
    compiled.linear_ghost_norms(arguments.target(a), rows(a), rows(g), norms.data_ptr())
    return norms


def accepts_sum(a: Tensor, g: Tensor, factors: Tensor, out: Tensor | None) -> bool:
    if not g.is_cpu or g.dtype not in DTYPES or not (out is None or out.is_contiguous()):
        return False
    d, p = a.shape[2], g.shape[2]
    if g.numel() * d <= panels.SMALL_WORK:
        return True
    # With wide vectors it keeps up with MKL, if each thread has enough columns or outputs.
    shares = max(d, p) // panels.PANEL_COLUMNS
    return d >= 24 and shares >= torch.get_num_threads() and compiled.isa().startswith("avx")


def linear_clipped_sum(a: Tensor, g: Tensor, factors: Tensor, out: Tensor | None) -> Tensor:
    total = with_huge_pages(new_floats(a, g.shape[2], a.shape[2])) if out is None else out
    factors = factors.contiguous()
    compiled.linear_clipped_sum(
        arguments.target(a), rows(a), rows(g), factors.data_ptr(), total.data_ptr(), out is not None
    )
    return total
