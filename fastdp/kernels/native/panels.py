"""Decides when the C++ GEMM beats PyTorch's, which first needs a scaled copy of an operand."""

import torch
from torch import Tensor

from fastdp.kernels.kernel import SMALL_WORK
from fastdp.kernels.native.arguments import DTYPES

# Beyond small work, G must stay in the cache, and each thread needs a panel of columns to itself.
MAX_GRADIENT_SIZE, PANEL_COLUMNS = 1 << 20, 96


def suit(g: Tensor, columns: int, out: Tensor | None) -> bool:
    """Whether the C++ GEMM should sum output gradients `g` with activations `columns` wide."""
    if not g.is_cpu or g.dtype not in DTYPES or not (out is None or out.is_contiguous()):
        return False
    size = g.numel()
    if size * columns <= SMALL_WORK:
        return True
    return size <= MAX_GRADIENT_SIZE and columns >= PANEL_COLUMNS * torch.get_num_threads()
