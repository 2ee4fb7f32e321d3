"""The site of a linear, conv, embedding or norm layer. A `Rule` gives the layer's arithmetic."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fastdp._engine.rows.layouts import Layout, Regular, rows_back, rows_first
from fastdp._engine.sample_grads.base import KeptGrad
from fastdp._engine.sample_grads.factored import BiasGrad
from fastdp._engine.sample_grads.ragged import by_sample
from fastdp._engine.sample_grads.shared import Part, in_part
from fastdp._engine.sites.autocast import cast
from fastdp._engine.sites.contract import (
    Receiver,
    describe,
    enter,
    lowered_dtype,
    receivers,
    site_function,
)
from fastdp._engine.sites.rules import LinearRule, Needs, Rule
from fastdp._torch_compat.tensors import is_view
from fastdp.errors import FastDPError


def _deliver(ctx: Any, receiver: Receiver, by_row: Sequence[Any], layout: Layout) -> None:
    """Hands the pass the sample grads of the weight and the bias, with one gradient a sample."""
    edges = ctx.next_functions[1:]
    for edge, sample_grad, part in zip(edges, by_row, ctx.parts, strict=False):
        if edge[0] is None:
            continue
        sample_grad = by_sample(sample_grad, layout)
        if type(sample_grad) is BiasGrad and not (ctx.direct and part is None):
            sample_grad = sample_grad.kept()
        if part is not None:
            sample_grad = in_part(sample_grad, part, edge[0].variable.shape)
        receiver.deliver(edge, sample_grad)


def _pull(ctx: Any, receiver: Receiver, pulled: Tensor, x: Tensor, weight: Tensor) -> None:
    """Delivers the sample grads that follow from those of the output, which is a weight."""
    needs = ctx.needs_input_grad[3:]
    # Every sample saw the same input here, so it is a batch of B copies.
    samples, dtype = len(pulled), x.dtype if x.is_floating_point() else pulled.dtype
    copies = x.expand(samples, *x.shape).flatten(0, 1)
    input_grads, *by_row = ctx.rule.backward(pulled.flatten(0, 1).to(dtype), copies, weight, needs)
    _deliver(ctx, receiver, by_row, Regular(0, samples, 1, len(x)))
    if needs[0]:
        receiver.deliver(ctx.next_functions[0], KeptGrad(input_grads.reshape(samples, *x.shape)))


def _by_layout(
    ctx: Any, receiver: Receiver, layout: Layout, tensors: Sequence[Tensor], needs: Needs
) -> Tensor | None:
    """Delivers the sample grads, and returns the input gradient if that is needed."""
    grads, x, weight = tensors
    is_moved = layout.axis or layout.axes > 1
    rows = (rows_first(grads, layout), rows_first(x, layout)) if is_moved else (grads, x)
    input_grad, *by_row = ctx.rule.backward(*rows, weight, needs)
    _deliver(ctx, receiver, by_row, layout)
    return rows_back(input_grad, layout, x.shape) if is_moved and needs[0] else input_grad


def _finish(ctx: Any, receiver: Receiver, *tensors: Tensor) -> None:
    """Delivers the sample grads that a pass has postponed."""
    if layout := receiver.visit(ctx, tensors[0]).layout:
        _by_layout(ctx, receiver, layout, tensors, (False, *ctx.needs_input_grad[4:]))


def _backward(ctx: Any, grads: Tensor | None, saved: Sequence[Tensor]) -> Tensor | None:
    """Delivers the sample grads that the pass wants, and returns the input gradient."""
    receiver, (grads, layout, pulled) = enter(ctx, grads)
    needs = ctx.needs_input_grad[3:]
    if pulled is None and (grads is None or (layout is None and not needs[0])):
        return None
    x, weight = saved or ctx.saved_tensors
    if receiver and pulled is not None:
        _pull(ctx, receiver, pulled, x, weight)
    if grads is None:
        return None
    if receiver is None or layout is None:
        return ctx.rule.backward(grads, x, weight, (needs[0], False, False))[0]
    return _by_layout(ctx, receiver, layout, (grads, x, weight), needs)


# The parts of the weight and of the bias that a site uses. None is the whole.
Parts = tuple[Part | None, Part | None]


@site_function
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
        return output.detach() if is_view(output) else output

    @staticmethod
    def backward(ctx: Any, grads: Any) -> tuple[Tensor | None, ...]:
        receiver, rule, needed = receivers.get(ctx.channel), ctx.rule, ctx.needs_input_grad[3]
        # A linear layer's sample grads are just its input and these gradients, so they can wait.
        can_wait = type(rule) is LinearRule and grads is not None and not torch.is_grad_enabled()
        # But at an odd width in 16 bits, they share a padded copy with the input gradient.
        can_wait = can_wait and (grads.itemsize > 2 or grads.shape[-1] % 8 == 0)
        saved = ctx.saved_tensors if can_wait and receiver and ctx.layout else ()
        if receiver and saved and receiver.postpones(ctx, _finish, (grads, *saved)):
            input_grad = rule.input_grad(grads, saved[1]) if needed else None
        else:
            input_grad = _backward(ctx, grads, saved)
        return None, None, None, input_grad if needed else None, None, None


def run_site(
    channel: int,
    rule: Rule,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    on_data: bool,
    parts: Parts = (None, None),
) -> Tensor:
    """Returns `rule.forward(x, weight, bias)`, with a site as its autograd node."""
    if x.layout is not torch.strided:
        raise FastDPError(
            f"A layer with a trainable weight of shape {list(weight.shape)} was given a sparse "
            "input, whose samples cannot be clipped. Call .to_dense() on the batch, or look its "
            "indices up in an nn.EmbeddingBag."
        )
    lowered = lowered_dtype(x, weight) if rule.follows_autocast else None
    if lowered is not None and x.dtype is not lowered:
        x = x.to(lowered)
    output = Site.apply(rule, lowered, parts, x, weight, bias)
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
