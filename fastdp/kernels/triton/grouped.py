"""Many 16-bit linear layers to a launch. `kernels/layer_by_layer.py` specifies each function.

Layers that take the same tiles share a launch. An operand whose rows are not aligned is copied.
"""

import functools
from collections import defaultdict
from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from fastdp.kernels import alignment, factor_rows
from fastdp.kernels.triton import configs, kept
from fastdp.kernels.triton.launch import architecture, cdiv, launch
from fastdp.kernels.triton.table import tensor_tables

# Offsets within one tile are 32-bit.
WIDEST = 1 << 23


def fits(a: Tensor, g: Tensor) -> bool:
    """Whether a layer has 16-bit operands, with sizes that fit these kernels' 32-bit indices."""
    B, T, d = a.shape
    return a.itemsize == 2 and max(d, g.shape[2]) < WIDEST and B * T < configs.LONGEST_AXIS


class Operands(NamedTuple):
    """The activations or the output gradients of some layers, in aligned rows.

    Attributes:
        fields: Each one's address, sample stride, row stride and width, for a table.
    """

    tensors: list[Tensor]
    fields: list[tuple[int, int, int, int]]


@functools.lru_cache(1024)
def layout(shape: Sequence[int], strides: Sequence[int]) -> tuple[int, int, int]:
    """The sample stride, the row stride and the width of aligned rows.

    The stride of an axis of size 1 is arbitrary, so it is replaced by an aligned one.
    """
    (B, T, width), (sample_stride, row_stride, _) = shape, strides
    row_stride = row_stride if T > 1 else alignment.padded_width(width)
    return sample_stride if B > 1 else T * row_stride, row_stride, width


def operands(tensors: Sequence[Tensor]) -> Operands:
    found = Operands([], [])
    for rows in tensors:
        strides = rows.stride()
        if strides[1] >= WIDEST or not alignment.is_aligned(rows):
            rows = alignment.aligned(rows.contiguous() if strides[1] >= WIDEST else rows)
            strides = rows.stride()
        found.tensors.append(rows)
        found.fields.append((rows.data_ptr(), *layout(rows.shape, strides)))
    return found


def _by_tiles(
    lengths: Sequence[int], choose: Callable[[int], configs.Tiles]
) -> dict[configs.Tiles, list[int]]:
    """Groups the layers' indices by the tiles that `choose` picks for their T."""
    found, chosen = defaultdict(list), {T: choose(T) for T in set(lengths)}
    for layer, T in enumerate(lengths):
        found[chosen[T]].append(layer)
    return found


def grouped_ghost_norms(
    activations: list[Tensor], output_grads: list[Tensor], biases: list[bool], other: bool = False
) -> tuple[Tensor, Tensor]:
    a, g, lengths = operands(activations), operands(output_grads), [x.shape[1] for x in activations]
    like, B, device = activations[0].new_empty(0), activations[0].shape[0], activations[0].device
    target = architecture(device)
    launches = _by_tiles(lengths, lambda T: configs.grouped_gram_tiles(T, target, other))
    sides = {
        layer: cdiv(lengths[layer], tiles.height)
        for tiles, layers in launches.items()
        for layer in layers
    }
    widths = [fields[3] * bias for fields, bias in zip(g.fields, biases, strict=True)]
    columns = list(accumulate(widths, initial=0))
    # Each tile of rows has its own sums of G. A layer with fewer tiles than another leaves zeros.
    counts = {side for layer, side in sides.items() if biases[layer]}
    new = torch.zeros if len(counts) > 1 else torch.empty
    sums = new(max(counts, default=1), B, columns[-1], dtype=torch.float32, device=device)
    squares = sums.new_empty(len(activations), B)
    described = [
        (
            [
                (*a.fields[i], *g.fields[i], lengths[i], columns[i] if biases[i] else -1, i)
                for i in layers
            ],
            [B * sides[i] * (sides[i] + 1) // 2 for i in layers],
        )
        for layers in launches.values()
    ]
    tables = tensor_tables(described, device)
    for (tiles, layers), (_, pieces), table in zip(
        launches.items(), described, tables, strict=True
    ):
        programs = sum(pieces)
        terms = sums.new_empty(programs, 2)
        launch(
            "grams.ghost_terms", programs, device, table, len(layers), like, terms,
            sums if any(biases[layer] for layer in layers) else None, B, columns[-1],
            TILE=tiles.height, TMA=configs.takes_tma(programs, target), **tiles.schedule,
        )  # fmt: skip
        launch(
            "grams.add_terms", len(layers) * B, device, table, terms, squares, B,
            TILE=tiles.height, num_warps=1,
        )  # fmt: skip
    return squares, sums.sum(0) if sums.shape[0] > 1 else sums.squeeze(0)


def _horner_plan(factors: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Computes the order, scales, ratios and count for `device/horner.py`, with no host wait."""
    (rows, stride), B = factor_rows.in_memory(factors), factors.shape[0]
    plans = rows.shape[0] if stride else 1
    order, live = (rows.new_empty(size, dtype=torch.int32) for size in ((plans, B + 1), plans))
    plan = order, rows.new_empty((plans, B + 1)), rows.new_empty((plans, B + 1)), live
    launch("factors.horner_plan", plans * cdiv(B, 32), rows.device, rows, *plan, B, TILE=32)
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
    a, g, lengths = operands(activations), operands(output_grads), [x.shape[1] for x in activations]
    like, B, device = activations[0].new_empty(0), factors.shape[0], factors.device
    plan, target, has_plans = _horner_plan(factors), architecture(device), factors.dim() > 1
    # A's padding is read too, and gives columns of the sum that are then cut off.
    shapes = [(y[3], alignment.padded_width(x[3])) for x, y in zip(a.fields, g.fields, strict=True)]
    sums, launches, described = {}, [], []
    by_tiles = _by_tiles(lengths, lambda T: configs.horner_tiles(T, target, other))
    for tiles, layers in by_tiles.items():
        needed = {shape: tiles.needed(*shape) for shape in set(shapes)}
        counts = [needed[shapes[i]] for i in layers]
        splits = configs.horner_splits(B, max(lengths[i] for i in layers), sum(counts))
        entries, leading = [], (splits,) * (splits > 1)
        for i in layers:
            if adds := bool(outs and splits == 1 and _takes_a_sum(outs[i], shapes[i])):
                sums[i] = outs[i]  # type: ignore[index]
            else:
                sums[i] = factors.new_empty(*leading, *shapes[i])
            rest = lengths[i], sums[i].data_ptr(), adds, i * has_plans
            entries.append((*a.fields[i][:3], shapes[i][1], *g.fields[i], *rest))
        described.append((entries, [splits * count for count in counts]))
        launches.append((tiles, layers, splits, splits * sum(counts)))
    tables = tensor_tables(described, device)
    for (tiles, layers, splits, programs), table in zip(launches, tables, strict=True):
        launch(
            "horner.clipped_sums", programs, device, table, len(layers), like, *plan, B, splits,
            TMA=configs.takes_tma(programs, target), **tiles.options,
        )  # fmt: skip
        if splits > 1:
            parts = [sums[layer] for layer in layers]
            totals = kept.kept_clipped_sums(parts, factors.new_ones(splits), None)
            sums.update(zip(layers, totals, strict=True))
    return [_result(sums[i], x[3], outs[i] if outs else None) for i, x in enumerate(a.fields)]


def _result(total: Tensor, width: int, out: Tensor | None) -> Tensor:
    """Cuts the padding columns off a sum, and adds it to `out` unless the kernel has done so."""
    if total is out:
        return total
    total = total if total.shape[1] == width else total[:, :width]
    return total.contiguous() if out is None else out.add_(total)
