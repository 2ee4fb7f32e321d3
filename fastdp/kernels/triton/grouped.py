"""Many 16-bit linear layers to a launch. `kernels/layer_by_layer.py` specifies each function.

Layers that take the same tiles share a launch. An operand whose rows are not aligned is copied.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from itertools import accumulate

import torch
from torch import Tensor

from fastdp.kernels import alignment
from fastdp.kernels.triton import configs, kept
from fastdp.kernels.triton.launch import architecture, cdiv, launch
from fastdp.kernels.triton.table import tensor_tables

# Offsets within one tile are 32-bit.
WIDEST = 1 << 23


def fits(a: Tensor, g: Tensor) -> bool:
    """Whether a layer has 16-bit operands, with sizes that fit these kernels' 32-bit indices."""
    B, T, d = a.shape
    return a.itemsize == 2 and max(d, g.shape[2]) < WIDEST and B * T < configs.LONGEST_AXIS


def aligned(rows: Tensor) -> Tensor:
    return alignment.aligned(rows.contiguous() if rows.stride(1) >= WIDEST else rows)


def operand(rows: Tensor) -> tuple[int, int, int, int]:
    """Returns the table fields of aligned rows: address, sample stride, row stride and width.

    The stride of an axis of size 1 is arbitrary, so it is replaced by an aligned one.
    """
    (B, T, width), (sample_stride, row_stride, _) = rows.shape, rows.stride()
    row_stride = row_stride if T > 1 else alignment.padded_width(width)
    return rows.data_ptr(), sample_stride if B > 1 else T * row_stride, row_stride, width


def _by_tiles(
    activations: Sequence[Tensor], choose: Callable[[int, int, bool], configs.Tiles], other: bool
) -> dict[configs.Tiles, list[int]]:
    """Groups the layers' indices by the tiles that `choose` picks for them."""
    found, target = defaultdict(list), architecture(activations[0].device)
    for layer, a in enumerate(activations):
        found[choose(a.shape[1], target, other)].append(layer)
    return found


def grouped_ghost_norms(
    activations: list[Tensor], output_grads: list[Tensor], biases: list[bool], other: bool = False
) -> tuple[Tensor, Tensor]:
    activations, output_grads = list(map(aligned, activations)), list(map(aligned, output_grads))
    like, B, device = activations[0].new_empty(0), len(activations[0]), activations[0].device
    launches = _by_tiles(activations, configs.grouped_gram_tiles, other)
    sides = {
        layer: cdiv(activations[layer].shape[1], tiles.height)
        for tiles, layers in launches.items()
        for layer in layers
    }
    columns = [0, *accumulate(g.shape[2] * b for g, b in zip(output_grads, biases, strict=True))]
    # Each tile of rows has its own sums of G. A layer with fewer tiles than another leaves zeros.
    counts = {side for layer, side in sides.items() if biases[layer]}
    new = torch.zeros if len(counts) > 1 else torch.empty
    sums = new(max(counts, default=1), B, columns[-1], dtype=torch.float32, device=device)
    squares = sums.new_empty(len(activations), B)
    described = []
    for layers in launches.values():
        entries = []
        for layer in layers:
            a, g = activations[layer], output_grads[layer]
            column = columns[layer] if biases[layer] else -1
            entries.append((*operand(a), *operand(g), a.shape[1], column, layer))
        pieces = [B * sides[layer] * (sides[layer] + 1) // 2 for layer in layers]
        described.append((entries, pieces))
    tables = tensor_tables(described, device)
    for (tiles, layers), (_, pieces), table in zip(
        launches.items(), described, tables, strict=True
    ):
        terms = sums.new_empty(sum(pieces), 2)
        launch(
            "grams.ghost_terms", len(terms), device, table, len(layers), like, terms,
            sums if any(biases[layer] for layer in layers) else None, B, columns[-1],
            TILE=tiles.height, TMA=configs.takes_tma(len(terms), architecture(device)),
            **tiles.schedule,
        )  # fmt: skip
        launch(
            "grams.add_terms", len(layers) * B, device, table, terms, squares, B,
            TILE=tiles.height, num_warps=1,
        )  # fmt: skip
    return squares, sums.sum(0) if len(sums) > 1 else sums.squeeze(0)


def _horner_plan(factors: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Computes the order, scales, ratios and count for `device/horner.py`, with no host wait."""
    B, device = len(factors), factors.device
    order, live = (factors.new_empty(size, dtype=torch.int32) for size in (B, 1))
    plan = order, factors.new_empty(B + 1), factors.new_empty(B), live
    launch("factors.horner_plan", cdiv(B, 32), device, factors.contiguous(), *plan, B, TILE=32)
    return plan


def _takes_a_sum(out: Tensor, shape: tuple[int, int]) -> bool:
    """Whether the kernel can add a sum of this padded shape straight into `out`."""
    return out.shape == shape and out.is_contiguous() and out.data_ptr() % alignment.BYTES == 0


def grouped_clipped_sums(
    activations: list[Tensor],
    output_grads: list[Tensor],
    factors: Tensor,
    outs: list[Tensor] | None,
    other: bool = False,
) -> list[Tensor]:
    widths = [a.shape[2] for a in activations]
    activations = [alignment.with_padding(aligned(a)) for a in activations]
    output_grads = list(map(aligned, output_grads))
    like, B, device = activations[0].new_empty(0), len(factors), factors.device
    plan, sums, launches, described = _horner_plan(factors), {}, [], []
    for tiles, layers in _by_tiles(activations, configs.horner_tiles, other).items():
        shapes = [(output_grads[layer].shape[2], activations[layer].shape[2]) for layer in layers]
        counts = [tiles.needed(*shape) for shape in shapes]
        longest = max(activations[layer].shape[1] for layer in layers)
        splits, entries = configs.horner_splits(B, longest, sum(counts)), []
        for layer, shape in zip(layers, shapes, strict=True):
            a, g, out = activations[layer], output_grads[layer], outs[layer] if outs else None
            if out is not None and splits == 1 and _takes_a_sum(out, shape):
                total = out
            else:
                total = factors.new_empty((splits,) * (splits > 1) + shape)
            sums[layer] = total
            entries.append((*operand(a), *operand(g), a.shape[1], total.data_ptr(), total is out))
        described.append((entries, [splits * count for count in counts]))
        launches.append((tiles, layers, splits, splits * sum(counts)))
    tables = tensor_tables(described, device)
    for (tiles, layers, splits, programs), table in zip(launches, tables, strict=True):
        launch(
            "horner.clipped_sums", programs, device, table, len(layers), like, *plan, B, splits,
            TMA=configs.takes_tma(programs, architecture(device)), **tiles.options,
        )  # fmt: skip
        if splits > 1:
            parts = [sums[layer] for layer in layers]
            totals = kept.kept_clipped_sums(parts, factors.new_ones(splits), None)
            sums.update(zip(layers, totals, strict=True))
    return [_result(sums[i], width, outs[i] if outs else None) for i, width in enumerate(widths)]


def _result(total: Tensor, width: int, out: Tensor | None) -> Tensor:
    """Cuts the padding columns off a sum, and adds it to `out` unless the kernel has done so."""
    if total is out:
        return total
    total = total if total.shape[1] == width else total[:, :width]
    return total.contiguous() if out is None else out.add_(total)
