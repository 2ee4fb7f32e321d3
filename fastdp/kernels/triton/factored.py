"""The general launchers for layers whose gradient is GᵢᵀAᵢ in each group: any dtype and strides.

`grouped.py` and `patches.py` have faster ones for 16-bit operands.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastdp.kernels import alignment, numerics
from fastdp.kernels.triton import configs
from fastdp.kernels.triton.launch import cdiv, launch

Operand = tuple[Tensor, int, int, int, int]


def rows(tensor: Tensor) -> Operand:
    """`[B,T,width]` as an operand."""
    sample_stride, row_stride, stride = tensor.stride()
    return tensor, sample_stride, 0, row_stride, stride


class Layer(NamedTuple):
    """One call of a layer. `device/tiles.py` describes operands and windows."""

    a: Operand
    g: Operand
    B: int
    T: int
    d: int
    p: int
    tf32: bool
    groups: int = 1
    window: tuple[int, ...] | None = None
    axes: int = 0
    channels_last: bool = False

    @property
    def device(self) -> torch.device:
        return self.a[0].device

    @property
    def half(self) -> bool:
        return self.a[0].dtype != torch.float32

    @property
    def aligned(self) -> bool:
        """Whether it is a 16-bit linear layer whose rows can be loaded 16 bytes at a time."""
        if not self.half or self.axes > 0:
            return False
        return all(x[4] == 1 and alignment.is_aligned(x[0]) for x in (self.a, self.g))

    @property
    def floors(self) -> tuple[float, ...]:
        return tuple(numerics.underflow_floor(n, torch.float32) for n in (self.d, self.p))

    def empty(self, *shape: int) -> Tensor:
        return torch.empty(shape, dtype=torch.float32, device=self.device)

    def precision(self, may_round: bool = False, scaled: bool = False) -> str:
        """Picks a precision for the products that keeps the bound (see docs/triton-kernels.md).

        `may_round` allows plain TF32, for gradients whose norm is taken of the stored values.
        `scaled` says that an operand has been multiplied by the clip factors, and so is fp32.
        """
        if self.half:
            return "tf32x2" if scaled else "ieee"
        if not self.tf32:
            return "ieee"
        return "tf32" if may_round else "tf32x3"

    def options(self, may_round: bool = False, scaled: bool = False) -> dict[str, Any]:
        precision = self.precision(may_round, scaled)
        return {"AXES": self.axes, "CHANNELS_LAST": self.channels_last, "PRECISION": precision}


def _marked(layer: Layer, squares: Tensor, diagonals: Tensor, slack: float = 1.0) -> Tensor:
    """Adds up each sample's terms, over all groups."""
    out = layer.empty(layer.B)
    launch(
        "norms.add_and_mark", layer.B, layer.device, squares, diagonals, out,
        squares.numel() // layer.B, diagonals.numel() // layer.B, slack, num_warps=1,
    )  # fmt: skip
    return out


def _single_row_norms(layer: Layer) -> Tensor:
    out = layer.empty(layer.B)
    launch(
        "norms.single_rows", layer.B, layer.device, layer.a, layer.g, out, layer.d, layer.p,
        *layer.floors, DEPTH=1024, ALIGNED=layer.aligned,
    )  # fmt: skip
    return out


def ghost_norms(layer: Layer) -> Tensor:
    if layer.T == 1 and layer.axes == 0:
        return _single_row_norms(layer)
    tiles = configs.gram_tiles(layer.T, layer.axes > 0)
    matrices, n = layer.B * layer.groups, cdiv(layer.T, tiles.height)
    squares, diagonals = layer.empty(matrices, n * (n + 1) // 2), layer.empty(matrices, n)
    launch(
        "norms.ghost_tiles", squares.numel(), layer.device, layer.a, layer.window, layer.g,
        squares, diagonals, layer.T, layer.d, layer.p, layer.groups, *layer.floors,
        **layer.options(), TILE=tiles.height, **tiles.schedule,
    )  # fmt: skip
    return _marked(layer, squares, diagonals)


def _tile_squares(layer: Layer, grads: Tensor | None, mask: Tensor | None) -> Tensor:
    wide = layer.half and layer.axes == 0 and configs.PRODUCT_GENERAL.depth < layer.T
    tiles = configs.PRODUCT_HALF if wide else configs.product_tiles(layer.p, layer.axes > 0)
    squares = layer.empty(layer.B, layer.groups * tiles.needed(layer.p, layer.d))
    launch(
        "products.sample_tiles", squares.numel(), layer.device, layer.a, layer.window, layer.g,
        None if grads is None else (grads, *grads.stride()),
        None if mask is None else (mask, 0, 0, *mask.stride()),
        squares, layer.T, layer.d, layer.p, layer.groups,
        **layer.options(may_round=grads is not None), **tiles.options,
    )  # fmt: skip
    return squares


def sample_grads(layer: Layer) -> tuple[Tensor, Tensor]:
    """Returns every gᵢ `[B·groups,p,d]` and the squared norms `[B]`."""
    grads = layer.empty(layer.B * layer.groups, layer.p, layer.d)
    return grads, _tile_squares(layer, grads, None).sum(1)


def stream_norms(layer: Layer, mask: Tensor | None) -> Tensor:
    """Returns ‖mask ⊙ gᵢ‖² `[B]`, marked. The layer must be linear."""
    height = 8
    diagonals = layer.empty(layer.B, cdiv(layer.T, height))
    launch(
        "norms.diagonal_tiles", diagonals.numel(), layer.device, layer.a, layer.g, diagonals,
        layer.T, layer.d, layer.p, *layer.floors, TILE=height, DEPTH=128,
    )  # fmt: skip
    if mask is not None and mask.dtype != torch.bool:
        diagonals *= mask.abs().max().square()
    elif mask is not None:
        diagonals *= mask.any()
    return _marked(layer, _tile_squares(layer, None, mask), diagonals, numerics.STREAM_SLACK)


def clipped_sum(
    layer: Layer, factors: Tensor, shape: tuple[int, ...], out: Tensor | None
) -> Tensor:
    """Σ cᵢgᵢ in the weight's `shape`, added to `out` if there is one."""
    B, T, d, p = layer.B, layer.T, layer.d, layer.p
    packed = configs.packs_samples(B, T, layer.half)
    tiles, options = configs.product_tiles(p, layer.axes > 0), layer.options(scaled=packed)
    if packed:
        options["ALIGNED"] = layer.aligned
        tiles = configs.PACKED_ALIGNED if options["ALIGNED"] else configs.PRODUCT_GENERAL
    programs = layer.groups * tiles.needed(p, d)
    share = configs.samples_per_split(B, T, programs)
    splits = cdiv(B, share)
    in_place = out is not None and splits == 1 and layer.axes == 0
    sums = out[None] if out is not None and in_place else layer.empty(splits * layer.groups, p, d)
    launch(
        "products.clipped_packed_tiles" if packed else "products.clipped_tiles", splits * programs,
        layer.device, layer.a, layer.window, layer.g, factors.contiguous(), (sums, *sums.stride()),
        B, T, share, d, p, layer.groups,
        ADD=in_place, **options, **tiles.options,
    )  # fmt: skip
    if out is not None and in_place:
        return out
    total = sums.view(shape) if splits == 1 else sums.view(splits, *shape).sum(0)
    return total if out is None else out.add_(total)
