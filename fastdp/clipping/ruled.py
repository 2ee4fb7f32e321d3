"""The site with a rule: a linear, conv, embedding or norm layer."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fastdp.clipping.casts import cast
from fastdp.clipping.layouts import Layout, Regular
from fastdp.clipping.merging import Part, in_part
from fastdp.clipping.records import BiasRecord, KeptRecord
from fastdp.clipping.rules import Rule
from fastdp.clipping.site import Receiver, describe, enter, lowered_dtype


def _deliver(ctx: Any, receiver: Receiver, left: Sequence[Any], layout: Layout) -> None:
    edges = ctx.next_functions[1:]
    for edge, record, part in zip(edges, left, ctx.parts, strict=False):
        if edge[0] is None:
            continue
        if not layout.one_row_each:
            record = record.grouped(layout)
        if isinstance(record, BiasRecord) and not (ctx.direct and part is None):
            record = record.kept()
        if part is not None:
            record = in_part(record, part, edge[0].variable.shape)
        receiver.deliver(edge, record)


def _backward(ctx: Any, grads: Tensor | None, needs: tuple[bool, ...]) -> Tensor | None:
    receiver, (grads, layout, pulled) = enter(ctx, grads)
    if pulled is None and (grads is None or (layout is None and not needs[0])):
        return None
    x, weight = ctx.saved_tensors
    if receiver and pulled is not None:
        # Every sample saw the same input here, so it is a batch of B copies.
        samples, dtype = len(pulled), x.dtype if x.is_floating_point() else pulled.dtype
        copies = x.expand(samples, *x.shape).flatten(0, 1)
        input_grads, *left = ctx.rule.backward(
            pulled.flatten(0, 1).to(dtype), copies, weight, needs
        )
        _deliver(ctx, receiver, left, Regular(0, samples, 1, len(x)))
        if needs[0]:
            record = KeptRecord(input_grads.reshape(samples, *x.shape))
            receiver.deliver(ctx.next_functions[0], record)
    if grads is None:
        return None
    if receiver is None or layout is None:
        return ctx.rule.backward(grads, x, weight, (needs[0], False, False))[0]
    if layout.axis:
        grads, x = grads.movedim(layout.axis, 0), x.movedim(layout.axis, 0)
    input_grad, *left = ctx.rule.backward(grads, x, weight, needs)
    _deliver(ctx, receiver, left, layout)
    return input_grad.movedim(0, layout.axis) if layout.axis and needs[0] else input_grad


# The parts of the weight and of the bias that a site uses. None is the whole.
Parts = tuple[Part | None, Part | None]


class Site(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        rule: Rule,
        lowered: torch.dtype | None,
        parts: Parts,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
    ) -> Tensor:
        ctx.rule, ctx.parts = rule, parts
        if lowered is not None:
            weight = cast(weight, parts[0], lowered)
            bias = None if bias is None else cast(bias, parts[1], lowered)
        else:
            if parts[0] is not None:
                weight = parts[0].of(weight)
            if parts[1] is not None and bias is not None:
                bias = parts[1].of(bias)
        ctx.save_for_backward(x, weight)
        ctx.set_materialize_grads(False)
        output = rule.forward(x, weight, bias)
        # Autograd forbids in-place changes to a view that a custom function returns.
        return output.detach() if output._is_view() else output

    @staticmethod
    def backward(ctx: Any, grads: Tensor | None) -> tuple[Tensor | None, ...]:
        needs = ctx.needs_input_grad[3:]
        input_grad = _backward(ctx, grads, needs)
        return None, None, None, input_grad if needs[0] else None, None, None


Site._backward_cls.is_site = True


def run_site(
    channel: int,
    rule: Rule,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    on_data: bool,
    parts: Parts = (None, None),
) -> Tensor:
    lowered = lowered_dtype(x, weight) if rule.follows_autocast else None
    output = Site.apply(rule, lowered, parts, x if lowered is None else x.to(lowered), weight, bias)
    row_axes = rule.row_axes(output.dim())
    return describe(
        output,
        channel,
        type(rule),
        (weight, bias),
        row_axes=row_axes,
        on_data=on_data,
        first_weight=1,
    )
