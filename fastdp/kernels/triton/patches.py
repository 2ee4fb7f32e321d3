"""16-bit convolutions of one group, on aligned rows. `reference/conv.py` specifies the kernels."""

import math

import torch
from torch import Tensor

from fastdp.kernels import alignment
from fastdp.kernels.geometry import ConvGeometry
from fastdp.kernels.triton import configs, conv, factored, grouped
from fastdp.kernels.triton.launch import architecture, cdiv, launch

_TILE = 64


def accepts_rows(x: Tensor, g: Tensor, geometry: ConvGeometry) -> bool:
    return x.itemsize == 2 and geometry.groups == 1


def accepts_kept(x: Tensor, g: Tensor, geometry: ConvGeometry) -> bool:
    """Whether `conv_kept_grads` takes this call. Patches that do not overlap are left to cuBLAS."""
    spans = zip(geometry.kernel_size, geometry.stride, strict=True)
    if not accepts_rows(x, g, geometry) or all(size <= step for size, step in spans):
        return False
    # Offsets within a sample are 32-bit, and rows are divided through a reciprocal.
    channels, outputs = alignment.padded_width(x.shape[1]), g.shape[2:]
    padded = math.prod(n + 2 * pad for n, pad in zip(x.shape[2:], geometry.padding, strict=True))
    largest = max(padded * channels, outputs.numel() * max(outputs[1:], default=1))
    return largest < 1 << 30 and max(channels * geometry.taps, g.shape[1]) < grouped.WIDEST


def _pixels(image: Tensor) -> Tensor:
    """`[B, channels, *size]` as `[B, pixels, channels]`."""
    return image.flatten(2).mT


def _multiple(operand: factored.Operand, rows: int) -> int:
    """How many pixels of a channels-first image one load can take: four at 14×14, one at 7×7."""
    _, sample_stride, _, row_stride, column_stride = operand
    return math.gcd(8, rows, sample_stride, column_stride) if row_stride == 1 else 1


def _copied(a: Tensor | factored.Layer, g: Tensor, copy_a: bool) -> tuple[Tensor, Tensor]:
    """Returns A and G as aligned rows, copying whichever needs it in a single launch.

    `a` is either rows, or a layer whose patches are to be unfolded.
    """
    if isinstance(a, Tensor):
        source, window, axes, (a_rows, d) = factored.rows(a), None, 0, a.shape[1:]
    else:
        source, window, axes, (a_rows, d) = a.a, a.window, a.axes, (a.T, a.d)
    B, T, p = g.shape
    copy_g = not alignment.is_aligned(g) or g.stride(1) >= grouped.WIDEST
    outs, pieces = list[Tensor | None](), []
    for copy, rows, width in ((copy_a, a_rows, d), (copy_g, T, p)):
        outs.append(g.new_empty(B, rows, alignment.padded_width(width)) if copy else None)
        pieces.append(copy * B * cdiv(rows, _TILE) * cdiv(width, _TILE))
    if copy_a or copy_g:
        launch(
            "patches.copy_rows", sum(pieces), g.device, source, window, outs[0], a_rows, d,
            pieces[0], factored.rows(g), outs[1], T, p, AXES=axes, A_ALONG_ROWS=source[4] != 1,
            G_ALONG_ROWS=g.stride(2) != 1, A_MULTIPLE=_multiple(source, a_rows),
            G_MULTIPLE=_multiple(factored.rows(g), T), TILE=_TILE, num_warps=8,
        )  # fmt: skip
    a = source[0] if outs[0] is None else outs[0][..., :d]
    return a, g if outs[1] is None else outs[1][..., :p]


def conv_rows(x: Tensor, g: Tensor, geometry: ConvGeometry) -> tuple[Tensor, Tensor]:
    if geometry.is_pointwise:
        rows = _pixels(x)
        return _copied(rows, _pixels(g), not alignment.is_aligned(rows))
    return _copied(conv.layer(x, g, geometry), _pixels(g), True)


def _layout(rows: Tensor) -> tuple[int, int, int]:
    return grouped.layout(rows.shape, rows.stride())


def conv_kept_grads(x: Tensor, g: Tensor, geometry: ConvGeometry) -> Tensor:
    (B, C, *size), p, image = x.shape, g.shape[1], _pixels(x)
    channels = alignment.padded_width(C)
    ready = channels == C and alignment.is_aligned(image) and _layout(image)[1] == C
    image, grads = _copied(image, _pixels(g), not ready)
    x_stride, _, _ = _layout(image)
    g_stride, g_pitch, _ = _layout(grads)
    kept = x.new_empty((B, p, *geometry.kernel_size, channels), dtype=torch.bfloat16)
    width, tiles = geometry.taps * channels, configs.conv_tiles(p, architecture(x.device))
    axes = reversed(list(zip(*geometry[:4], strict=True)))
    launch(
        "patches.kept_tiles", B * tiles.needed(p, width), x.device, image, x_stride // 8,
        tuple(reversed(size)), grads, g_stride // 8, g_pitch // 8, tuple(reversed(g.shape[2:])),
        kept, grads.shape[1], p, CHANNELS=channels, WIDTH=width,
        GEOMETRY=tuple(n for axis in axes for n in axis), **tiles.options,
    )  # fmt: skip
    return kept.movedim(-1, 2) if channels == C else kept[..., :C].movedim(-1, 2).contiguous()
