"""Where the CPU's own GEMM beats the libraries, which need a scaled copy of an operand first."""

import torch
from torch import Tensor

from fastdp.kernels.native.arguments import DTYPES

# Up to this many multiply-adds, the PyTorch calls cost more than the arithmetic.
SMALL_WORK = 1 << 22
# Beyond that, G must stay in the cache, and each thread needs a panel of columns to itself.
MAX_GRADIENT_SIZE, PANEL_COLUMNS = 1 << 20, 96


def suit(g: Tensor, columns: int, out: Tensor | None) -> bool:
    """For a clipped sum of the output gradients `g` with activations that many columns wide."""
    if not g.is_cpu or g.dtype not in DTYPES or not (out is None or out.is_contiguous()):
        return False
    size = g.numel()
    if size * columns <= SMALL_WORK:
        return True
    return size <= MAX_GRADIENT_SIZE and columns >= PANEL_COLUMNS * torch.get_num_threads()
