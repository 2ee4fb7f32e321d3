"""Takes the norms and the clipped sums of many sample grads in a few calls of the list ops."""

import functools
from collections.abc import Callable, Hashable
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from fastdp import ops
from fastdp._engine.parameters import Slot
from fastdp._engine.phases import NORMS, SUMS, Phases
from fastdp._engine.sample_grads.base import KeptGrad, SampleGrad
from fastdp._engine.sample_grads.cancelling import SplitGrad
from fastdp._engine.sample_grads.factored import BiasGrad
from fastdp.kernels.numerics import wide
from fastdp.ops import formed, grouped, kept

# Squared norms, `[B]` or `[N,B]`, each with the one or N parameters that it is of.
Squares = list[tuple[list[Slot], Tensor]]
# The clip factors `[B]` of all parameters, or of each.
Factors = Tensor | dict[Slot, Tensor]
# With so few rows a sample, other kernels may be faster, so such layers get a call of their own.
_FEW_ROWS = 8
_place = attrgetter("device", "dtype")


def _kind(sample_grad: SampleGrad) -> Hashable:
    """A key that is equal for sample grads that can share a call."""
    first = sample_grad.tensors[0]
    if not sample_grad.shares_launches:
        return _place(first)
    marks = id(sample_grad.is_marked) if type(sample_grad) is SplitGrad else None
    return _place(first), first.shape[1] <= _FEW_ROWS, marks


def _view(tensor: Tensor) -> Hashable:
    """A key that is equal for tensors that are the same values in the same memory."""
    return tensor.untyped_storage(), tensor.storage_offset(), tensor.shape, tensor.stride()


def _ghost_norms(
    layers: list[SampleGrad], biases: dict[Hashable, Slot]
) -> tuple[Tensor, dict[Slot, Tensor]]:
    """The marked norms `[N,B]`, and the gradients of the `biases` whose rows a layer holds too."""
    pairs, found = [], []
    for a, g in (layer.tensors for layer in layers):
        slot = biases.pop(_view(g), None) if biases else None
        if slot is None and biases and (slot := biases.pop(_view(a), None)):
            a, g = g, a  # A transposed weight holds G first, and its norm does not mind the order.
        pairs.append((a, g))
        found.append(slot)
    activations, output_grads = zip(*pairs, strict=True)
    squares, sums = grouped.marked_ghost_norms(activations, output_grads, list(map(bool, found)))
    if not any(found):
        return squares, {}
    widths = {slot: g.shape[2] for slot, g in zip(found, output_grads, strict=True) if slot}
    return squares, dict(zip(widths, sums.split_with_sizes(list(widths.values()), 1), strict=True))


def resolved(layers: list[Any], marked: Tensor) -> tuple[Tensor, list[SampleGrad]]:
    """`FactoredGrad.measured` for layers that share launches.

    A sample is formed in all or none of the layers that may have a mark.
    """
    if not any(layer.can_cancel for layer in layers):
        return marked.abs(), layers
    numbers = formed.rows_with_marks(marked)
    if numbers == []:
        return marked, layers
    chosen = layers if numbers is None else [layers[number] for number in numbers]
    activations, output_grads = zip(*[layer.tensors for layer in chosen], strict=True)
    form = functools.partial(formed.grouped_formed, activations, output_grads)
    if numbers is None:
        marked, is_marked = formed.resolved(marked, form)
    else:
        marked[numbers], is_marked = formed.resolved(marked[numbers], form)
    assert is_marked is not None
    for number in numbers or range(len(layers)):
        layers[number] = SplitGrad(layers[number], is_marked)
    return marked, layers


def squared_norms(sample_grads: dict[Slot, SampleGrad], phases: Phases) -> Squares:
    """Returns their squared norms. It replaces each by the form that those norms bound."""
    squares: Squares = []
    layers: dict[Hashable, list[Slot]] = {}
    biases: list[Slot] = []
    for slot, sample_grad in sample_grads.items():
        if sample_grad.shares_launches:
            layers.setdefault(_kind(sample_grad), []).append(slot)
        elif isinstance(sample_grad, BiasGrad):
            biases.append(slot)
    waiting = {_view(sample_grads[slot].tensors[0]): slot for slot in biases}
    for slots in layers.values():
        with phases.span(NORMS, slots):
            held = [sample_grads[slot] for slot in slots]
            marked, bias_grads = _ghost_norms(held, waiting)
            norms, held = resolved(held, marked)
        squares.append((slots, norms))
        sample_grads.update(zip(slots, held, strict=True))
        sample_grads.update((slot, KeptGrad(grads)) for slot, grads in bias_grads.items())
    for slot in phases.each(NORMS, [one for one in biases if type(sample_grads[one]) is BiasGrad]):
        sample_grads[slot] = sample_grads[slot].kept()
    in_full: dict[Hashable, list[Slot]] = {}
    for slot, sample_grad in sample_grads.items():
        if isinstance(sample_grad, KeptGrad) and len(sample_grad.tensors) == 1:
            in_full.setdefault(_kind(sample_grad), []).append(slot)
        elif not sample_grad.shares_launches:
            with phases.span(NORMS, (slot,)):
                norms, sample_grads[slot] = sample_grad.measured()
            squares.append(([slot], norms))
    for slots in in_full.values():
        with phases.span(NORMS, slots):
            squares.append(
                (slots, ops.kept_norms([sample_grads[slot].tensors[0] for slot in slots]))
            )
    return squares


def _suited(factors: Tensor, data: Tensor) -> Tensor:
    """Moves `factors` to where `data` is: a model may span devices, or mix in float64."""
    device, dtype = data.device, wide(data.dtype)
    return (
        factors if (factors.device, factors.dtype) == (device, dtype) else factors.to(device, dtype)
    )


def factors_of(factors: Factors, slot: Slot) -> Tensor:
    return factors[slot] if isinstance(factors, dict) else factors


def _side_by_side(factors: Factors, slots: list[Slot]) -> Tensor:
    """The factors of a list op: `[B]`, or `[B,N]` if each parameter has its own."""
    return (
        torch.stack([factors[slot] for slot in slots]).T if isinstance(factors, dict) else factors
    )


def _add_kept(sample_grads: list[SampleGrad], totals: list[Any], factors: Tensor) -> list[Tensor]:
    grads = [sample_grad.tensors[0] for sample_grad in sample_grads]
    return kept.clipped_sums(grads, factors, None if totals[0] is None else totals)


def _add_layers(sample_grads: list[SampleGrad], totals: list[Any], factors: Tensor) -> list[Tensor]:
    activations, output_grads = zip(
        *(sample_grad.tensors for sample_grad in sample_grads), strict=True
    )
    first, marked = sample_grads[0], None
    if isinstance(first, SplitGrad):
        factors, marked = first.split(factors)
    # A channels-last weight's sum cannot be viewed as a matrix.
    in_place = all(
        total is not None and (total.dim() == 2 or total.is_contiguous()) for total in totals
    )
    outs = [total.flatten(1) for total in totals] if in_place else None
    sums = grouped.clipped_sums(activations, output_grads, factors, outs)
    if marked is not None:
        formed.grouped_formed(activations, output_grads, marked, sums)
    if in_place:
        return totals
    # Only a convolution's sample grad has settings, which are its weight's shape.
    pairs = zip(sums, sample_grads, strict=True)
    shaped = (new.view(one.settings) if one.settings else new for new, one in pairs)
    return [new if old is None else old.add_(new) for new, old in zip(shaped, totals, strict=True)]


def add_clipped(
    sample_grads: dict[Slot, SampleGrad],
    factors: Factors,
    so_far: Callable[[Slot], Tensor | None],
    finish: Callable[[dict[Slot, Tensor]], None],
    phases: Phases,
) -> None:
    """Adds Σ cᵢgᵢ to each sum `so_far`, or starts one, and hands the sums to `finish`.

    It empties `sample_grads`, to free them as it goes.
    """
    batches: dict[Hashable, list[tuple[Slot, SampleGrad, Tensor | None]]] = {}
    while sample_grads:
        slot, sample_grad = sample_grads.popitem()
        total = so_far(slot)
        if sample_grad.shares_launches or isinstance(sample_grad, KeptGrad):
            batches.setdefault((_kind(sample_grad), total is None), []).append(
                (slot, sample_grad, total)
            )
            continue
        with phases.span(SUMS, (slot,)):
            own = _suited(factors_of(factors, slot), sample_grad.tensors[-1])
            if total is None:
                total = sample_grad.clipped_sum(own)
            else:
                sample_grad.accumulate(total, own)
            finish({slot: total})
    # These are handed over together, since the copies into 16-bit gradients share launches too.
    done: dict[Slot, Tensor] = {}
    while batches:
        slots, held, totals = map(list, zip(*batches.popitem()[1], strict=True))
        add = _add_layers if held[0].shares_launches else _add_kept
        with phases.span(SUMS, slots):
            sums = add(held, totals, _suited(_side_by_side(factors, slots), held[0].tensors[0]))
            done.update(zip(slots, sums, strict=True))
            if not batches:
                finish(done)
