"""Norms and products over segments of rows, on a CPU."""

from typing import Any

from torch import Tensor

from fastdp.kernels.native import arguments
from fastdp.kernels.native.arguments import DTYPES, new_floats, rows
from fastdp.kernels.native.extension import compiled
from fastdp.kernels.native.linear import MAX_TILED_WIDTH
from fastdp.kernels.pages import with_huge_pages


def accepts(a: Tensor, g: Tensor, *rest: Any) -> bool:
    is_narrow = max(a.shape[2], g.shape[2]) <= MAX_TILED_WIDTH
    return a.is_cpu and a.dtype in DTYPES and g.dtype is a.dtype and is_narrow


def _segments(a: Tensor, g: Tensor, order: Tensor, bounds: Tensor) -> Any:
    return rows(a), rows(g), order.data_ptr(), bounds.data_ptr(), len(bounds) - 1


def segment_norms(a: Tensor, g: Tensor, order: Tensor, bounds: Tensor, ghost_rows: int) -> Tensor:
    norms, segments = new_floats(a, len(bounds) - 1), _segments(a, g, order, bounds)
    compiled.segment_norms(arguments.target(a), segments, ghost_rows, norms.data_ptr())
    return norms


def segment_products(
    a: Tensor, g: Tensor, order: Tensor, bounds: Tensor, factors: Tensor | None
) -> Tensor:
    products = with_huge_pages(new_floats(a, len(bounds) - 1, g.shape[2], a.shape[2]))
    segments, address = _segments(a, g, order, bounds), 0 if factors is None else factors.data_ptr()
    compiled.segment_products(arguments.target(a), segments, address, products.data_ptr())
    return products
