"""Takes the norms and the clipped sums of many sample grads in a few calls of the list ops."""

import functools
from collections.abc import Callable, Hashable
from typing import Any

from torch import Tensor

from fastdp import ops
from fastdp._engine.parameters import Slot
from fastdp._engine.phases import NORMS, SUMS, Phases
from fastdp._engine.sample_grads.base import KeptGrad, SampleGrad
from fastdp._engine.sample_grads.cancelling import SplitGrad
from fastdp._engine.sample_grads.factored import BiasGrad
from fastdp.kernels.numerics import wide
from fastdp.ops import formed, grouped

# Squared norms, `[B]` or `[N,B]`, each with the one or N parameters that it is of.
Squares = list[tuple[list[Slot], Tensor]]
# With so few rows a sample, other kernels may be faster, so such layers get a call of their own.
_FEW_ROWS = 8


def _kind(sample_grad: SampleGrad) -> Hashable:
    """A key that is equal for sample grads that can share a call."""
    first = sample_grad.tensors[0]
    short = sample_grad.shares_launches and first.shape[1] <= _FEW_ROWS
    marks = id(sample_grad.is_marked) if isinstance(sample_grad, SplitGrad) else None
    return first.device, first.dtype, sample_grad.shares_launches, short, marks


def _view(tensor: Tensor) -> Hashable:
    """A key that is equal for tensors that are the same values in the same memory."""
    return tensor.untyped_storage(), tensor.storage_offset(), tensor.shape, tensor.stride()


def _ghost_norms(
    layers: list[SampleGrad], biases: dict[Hashable, Slot]
) -> tuple[Tensor, dict[Slot, Tensor]]:
    """The marked norms `[N,B]`, and the gradients of the `biases` whose rows a layer holds too."""
    pairs, found = [], []
    for a, g in (layer.tensors for layer in layers):
        # A transposed weight holds G first, and its norm does not mind the order.
        a, g = (g, a) if _view(a) in biases and _view(g) not in biases else (a, g)
        pairs.append((a, g))
        found.append(biases.pop(_view(g), None))
    activations, output_grads = zip(*pairs, strict=True)
    squares, sums = grouped.marked_ghost_norms(activations, output_grads, list(map(bool, found)))
    widths = {slot: g.shape[2] for slot, g in zip(found, output_grads, strict=True) if slot}
    return squares, dict(zip(widths, sums.split_with_sizes(list(widths.values()), 1), strict=True))


def _resolved(layers: list[Any], marked: Tensor) -> tuple[Tensor, list[SampleGrad]]:
    """`FactoredGrad.measured` for layers that share launches. A sample is formed in all or none."""
    activations, output_grads = zip(*(layer.tensors for layer in layers), strict=True)
    if all(a.shape[1] == 1 for a in activations):
        return marked.abs(), layers
    form = functools.partial(formed.grouped_formed, activations, output_grads)
    squares, is_marked = formed.resolved(marked, form)
    if is_marked is not None:
        layers = [SplitGrad(layer, is_marked) for layer in layers]
    return squares, layers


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
            norms, held = _resolved(held, marked)
        squares.append((slots, norms))
        sample_grads.update(zip(slots, held, strict=True))
        sample_grads.update((slot, KeptGrad(grads)) for slot, grads in bias_grads.items())
    for slot in biases:
        with phases.span(NORMS, (slot,)):
            sample_grads[slot] = sample_grads[slot].kept()
    kept: dict[Hashable, list[Slot]] = {}
    for slot, sample_grad in sample_grads.items():
        if isinstance(sample_grad, KeptGrad) and len(sample_grad.tensors) == 1:
            kept.setdefault(_kind(sample_grad), []).append(slot)
        elif not sample_grad.shares_launches:
            with phases.span(NORMS, (slot,)):
                norms, sample_grads[slot] = sample_grad.measured()
            squares.append(([slot], norms))
    for slots in kept.values():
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


def _add_kept(sample_grads: list[SampleGrad], totals: list[Any], factors: Tensor) -> list[Tensor]:
    grads = [sample_grad.tensors[0] for sample_grad in sample_grads]
    if totals[0] is None:
        return ops.kept_clipped_sums(grads, factors)
    ops.kept_clip_accumulate_(totals, grads, factors)
    return totals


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
    if in_place:
        sums = [total.flatten(1) for total in totals]
        ops.grouped_clip_accumulate_(sums, activations, output_grads, factors)
    else:
        sums = ops.grouped_clipped_sums(activations, output_grads, factors)
    if marked is not None:
        formed.grouped_formed(activations, output_grads, marked, sums)
    if in_place:
        return totals
    # Only a convolution's sample grad has settings, which are its weight's shape.
    shaped = (
        new.view(one.settings or new.shape) for new, one in zip(sums, sample_grads, strict=True)
    )
    return [new if old is None else old.add_(new) for new, old in zip(shaped, totals, strict=True)]


def add_clipped(
    sample_grads: dict[Slot, SampleGrad],
    factors: Tensor,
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
            if total is None:
                total = sample_grad.clipped_sum(_suited(factors, sample_grad.tensors[-1]))
            else:
                sample_grad.accumulate(total, _suited(factors, sample_grad.tensors[-1]))
            finish({slot: total})
    # These are handed over together, since the copies into 16-bit gradients share launches too.
    done: dict[Slot, Tensor] = {}
    while batches:
        slots, held, totals = map(list, zip(*batches.popitem()[1], strict=True))
        add = _add_layers if held[0].shares_launches else _add_kept
        with phases.span(SUMS, slots):
            sums = add(held, totals, _suited(factors, held[0].tensors[0]))
            done.update(zip(slots, sums, strict=True))
            if not batches:
                finish(done)
