"""The ghost norm of short sequences, and the clipped sum on a CPU."""

from torch import Tensor

from fastdp.kernels.native import arguments, panels
from fastdp.kernels.native.arguments import DTYPES, new_floats, rows
from fastdp.kernels.native.extension import compiled

# Longer sequences belong to a GEMM. On a GPU the whole Gram also has to fit a thread's registers.
MAX_CPU_ROWS, MAX_CUDA_ROWS = 16, 8


def accepts_ghost(a: Tensor, g: Tensor) -> bool:
    longest = MAX_CPU_ROWS if a.is_cpu else MAX_CUDA_ROWS
    return a.shape[1] <= longest and a.dtype in DTYPES and g.dtype is a.dtype


def linear_ghost_norms(a: Tensor, g: Tensor) -> Tensor:
    norms = new_floats(a, a.shape[0])
    compiled.linear_ghost_norms(arguments.target(a), rows(a), rows(g), norms.data_ptr())
    return norms


def accepts_sum(a: Tensor, g: Tensor, factors: Tensor, out: Tensor | None) -> bool:
    return panels.suit(g, a.shape[2], out)


def linear_clipped_sum(a: Tensor, g: Tensor, factors: Tensor, out: Tensor | None) -> Tensor:
    total = new_floats(a, g.shape[2], a.shape[2]) if out is None else out
    factors = factors.contiguous()
    compiled.linear_clipped_sum(
        arguments.target(a), rows(a), rows(g), factors.data_ptr(), total.data_ptr(), out is not None
    )
    return total
