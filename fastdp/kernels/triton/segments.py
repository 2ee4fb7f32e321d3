"""Linear layers whose rows have owners. `reference/segments.py` specifies each function."""

from torch import Tensor

from fastdp.kernels.triton import configs
from fastdp.kernels.triton.launch import launch
from fastdp.kernels.triton.linear import layer_of

# Any segment may be the one that holds most rows, so each gets several programs.
_MOST_WORKERS, _PROGRAMS = 64, 1 << 16
# The number of tiles in a triangle of its Gram must fit 32 bits.
_MOST_GHOST_ROWS = 1 << 19


def fits(a: Tensor, g: Tensor) -> bool:
    return a.shape[0] * a.shape[1] < configs.LONGEST_AXIS


def segment_norms(a: Tensor, g: Tensor, order: Tensor, bounds: Tensor, ghost_rows: int) -> Tensor:
    layer, count = layer_of(a, g), len(bounds) - 1
    workers = max(1, min(_MOST_WORKERS, _PROGRAMS // count))
    squares, diagonals, out = *layer.empty(2, count * workers), layer.empty(count)
    operands, sizes = (layer.a, layer.g, order, bounds), (layer.T, layer.d, layer.p)
    split, grams = (min(ghost_rows, _MOST_GHOST_ROWS), workers), configs.GRAM_GENERAL
    launch(
        "segments.ghost_tiles", count * workers, a.device, *operands, squares, diagonals, *sizes,
        *split, *layer.floors, PRECISION=layer.precision(), TILE=grams.height, **grams.schedule,
    )  # fmt: skip
    launch(
        "segments.stream_tiles", count * workers, a.device, *operands, squares, *sizes, *split,
        PRECISION=layer.precision(), **configs.PRODUCT_GENERAL.options,
    )  # fmt: skip
    launch(
        "segments.add_and_mark", count, a.device, squares, diagonals, bounds, out, layer.T, *split,
        num_warps=1,
    )  # fmt: skip
    return out


def segment_products(
    a: Tensor, g: Tensor, order: Tensor, bounds: Tensor, factors: Tensor | None
) -> Tensor:
    layer, tiles = layer_of(a, g), configs.PRODUCT_GENERAL
    out = layer.empty(len(bounds) - 1, layer.p, layer.d)
    launch(
        "segments.product_tiles", len(out) * tiles.needed(layer.p, layer.d), a.device,
        layer.a, layer.g, order, bounds, factors, out, layer.T, layer.d, layer.p,
        PRECISION=layer.precision(scaled=factors is not None), **tiles.options,
    )  # fmt: skip
    return out
