"""Takes the norms and the clipped sums of many records in a few calls of the list ops."""

from collections.abc import Callable, Hashable
from typing import Any

from torch import Tensor

from fastdp import ops
from fastdp.clipping.phases import NORMS, SUMS, Phases
from fastdp.clipping.records import BiasRecord, KeptRecord, Record
from fastdp.clipping.slots import Slot
from fastdp.kernels.numerics import wide

# Squared norms, `[B]` or `[N,B]`, each with the one or N parameters that it is of.
Squares = list[tuple[list[Slot], Tensor]]
# With so few rows a sample, other kernels may be faster, so such layers get a call of their own.
_FEW_ROWS = 8


def _kind(record: Record) -> Hashable:
    """Equal for records that can share a call."""
    first = record.tensors[0]
    short = record.shares_launches and first.shape[1] <= _FEW_ROWS
    return first.device, first.dtype, record.shares_launches, short


def _view(tensor: Tensor) -> Hashable:
    """Equal for tensors that are the same values in the same memory."""
    return tensor.untyped_storage(), tensor.storage_offset(), tensor.shape, tensor.stride()


def _ghost_norms(
    layers: list[Record], biases: dict[Hashable, Slot]
) -> tuple[Tensor, dict[Slot, Tensor]]:
    """The norms `[N,B]`, and the gradients of those `biases` whose rows a layer holds too."""
    pairs, found = [], []
    for a, g in (layer.tensors for layer in layers):
        # A transposed weight holds G first, and its norm does not mind the order.
        a, g = (g, a) if _view(a) in biases and _view(g) not in biases else (a, g)
        pairs.append((a, g))
        found.append(biases.pop(_view(g), None))
    activations, output_grads = zip(*pairs, strict=True)
    squares, sums = ops.grouped_ghost_norms(activations, output_grads, list(map(bool, found)))
    widths = {slot: g.shape[2] for slot, g in zip(found, output_grads, strict=True) if slot}
    return squares, dict(zip(widths, sums.split_with_sizes(list(widths.values()), 1), strict=True))


def squared_norms(records: dict[Slot, Record], phases: Phases) -> Squares:
    """The norms of `records`, in which biases are replaced by their gradients on the way."""
    squares: Squares = []
    layers: dict[Hashable, list[Slot]] = {}
    biases: list[Slot] = []
    for slot, record in records.items():
        if record.shares_launches:
            layers.setdefault(_kind(record), []).append(slot)
        elif isinstance(record, BiasRecord):
            biases.append(slot)
    waiting = {_view(records[slot].tensors[0]): slot for slot in biases}
    for slots in layers.values():
        with phases.span(NORMS, slots):
            norms, bias_grads = _ghost_norms([records[slot] for slot in slots], waiting)
        squares.append((slots, norms))
        records.update((slot, KeptRecord(grads)) for slot, grads in bias_grads.items())
    for slot in biases:
        with phases.span(NORMS, (slot,)):
            records[slot] = records[slot].kept()
    kept: dict[Hashable, list[Slot]] = {}
    for slot, record in records.items():
        if isinstance(record, KeptRecord) and len(record.tensors) == 1:
            kept.setdefault(_kind(record), []).append(slot)
        elif not record.shares_launches:
            with phases.span(NORMS, (slot,)):
                squares.append(([slot], record.squared_norms()))
    for slots in kept.values():
        with phases.span(NORMS, slots):
            squares.append((slots, ops.kept_norms([records[slot].tensors[0] for slot in slots])))
    return squares


def _suited(factors: Tensor, data: Tensor) -> Tensor:
    """A model may spread over devices, or mix float64 with other dtypes."""
    device, dtype = data.device, wide(data.dtype)
    return (
        factors if (factors.device, factors.dtype) == (device, dtype) else factors.to(device, dtype)
    )


def _add_kept(records: list[Record], totals: list[Any], factors: Tensor) -> list[Tensor]:
    grads = [record.tensors[0] for record in records]
    if totals[0] is None:
        return ops.kept_clipped_sums(grads, factors)
    ops.kept_clip_accumulate_(totals, grads, factors)
    return totals


def _add_layers(records: list[Record], totals: list[Any], factors: Tensor) -> list[Tensor]:
    activations, output_grads = zip(*(record.tensors for record in records), strict=True)
    # A channels-last weight's sum cannot be viewed as a matrix.
    if all(total is not None and (total.dim() == 2 or total.is_contiguous()) for total in totals):
        outs = [total.flatten(1) for total in totals]
        ops.grouped_clip_accumulate_(outs, activations, output_grads, factors)
        return totals
    sums = ops.grouped_clipped_sums(activations, output_grads, factors)
    # Only a convolution's record has settings, which are its weight's shape.
    shaped = (new.view(one.settings or new.shape) for new, one in zip(sums, records, strict=True))
    return [new if old is None else old.add_(new) for new, old in zip(shaped, totals, strict=True)]


def add_clipped(
    records: dict[Slot, Record],
    factors: Tensor,
    so_far: Callable[[Slot], Tensor | None],
    finish: Callable[[dict[Slot, Tensor]], None],
    phases: Phases,
) -> None:
    """Adds Σ cᵢgᵢ to each sum `so_far`, or starts one, and hands them to `finish`.

    It empties `records`, to free them as it goes.
    """
    batches: dict[Hashable, list[tuple[Slot, Record, Tensor | None]]] = {}
    while records:
        slot, record = records.popitem()
        total = so_far(slot)
        if record.shares_launches or isinstance(record, KeptRecord):
            batches.setdefault((_kind(record), total is None), []).append((slot, record, total))
            continue
        with phases.span(SUMS, (slot,)):
            if total is None:
                total = record.clipped_sum(_suited(factors, record.tensors[-1]))
            else:
                record.accumulate(total, _suited(factors, record.tensors[-1]))
            finish({slot: total})
    while batches:
        slots, held, totals = map(list, zip(*batches.popitem()[1], strict=True))
        add = _add_layers if held[0].shares_launches else _add_kept
        with phases.span(SUMS, slots):
            sums = add(held, totals, _suited(factors, held[0].tensors[0]))
            finish(dict(zip(slots, sums, strict=True)))
