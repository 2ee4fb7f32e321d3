"""The slow site, for any function: its backward is run once for each sample's rows."""

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastdp._engine.rows import layouts
from fastdp._engine.rows.layouts import Layout
from fastdp._engine.sample_grads.base import SlowGrad
from fastdp._engine.sites import contract
from fastdp._engine.transfers import queued_to
from fastdp._engine.vjp import stacked, vjp
from fastdp.errors import FastDPError


class Call(NamedTuple):
    """A result with a graph of its own, whose leaves stand for the inputs and the weights."""

    result: Tensor
    inputs: Sequence[Tensor]
    weights: Sequence[Tensor]
    # If `result` is not finite: the same, from inputs with zeros for what was not finite.
    cleaned: Tensor | None


def _sample_grads(call: Call, name: str, grads: Tensor, layout: Layout) -> list[Tensor | None]:
    """Runs the call's backward once for each sample, and stacks the weights' gradients.

    All rows take part in each run, where 0·NaN would spoil every sample. So it uses the cleaned
    result if there is one, and gives NaN to only the samples that had it.
    """
    result, samples = call.result, range(layout.samples)
    grid = queued_to(layouts.grid_of(layout, grads.shape), grads.device)
    spoilt = []
    if call.cleaned is not None:
        owners = grid.expand_as(result)
        spoilt = [
            owner for owner in owners[~result.isfinite()].unique().tolist() if owner in samples
        ]
        changed = owners[call.cleaned != result].unique().tolist()
        if all(owner in spoilt or owner not in samples for owner in changed):
            result = call.cleaned
    unswitched = vjp([result], call.weights, [torch.zeros_like(grads)])
    if not all(grad is None or grad.isfinite().all() for grad in unswitched):
        raise FastDPError(
            f"In {name}, which takes the slow rule, a value that is not finite would spoil the "
            "gradients of all samples. Keep its inputs in a range where it has a finite gradient."
        )
    each = (torch.where(grid == sample, grads, 0) for sample in samples)
    found = stacked([vjp([result], call.weights, [one]) for one in each])
    for weight_grads in found if spoilt else ():
        if weight_grads is not None:
            weight_grads[spoilt] = torch.nan
    return found


@contract.site_function
class Opaque(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: Call, name: str, *tensors: Tensor) -> Tensor:
        ctx.call, ctx.function_name = call, name
        ctx.set_materialize_grads(False)
        return call.result.detach()

    @staticmethod
    def backward(ctx: Any, grads: Tensor | None) -> tuple[Tensor | None, ...]:
        receiver, (grads, layout, _) = contract.enter(ctx, grads)
        call, edges = ctx.call, ctx.next_functions[ctx.first_weight :]
        if call is None:
            raise RuntimeError("Trying to backward through the graph a second time.")
        if receiver and receiver.last:
            ctx.call = None
        input_grads: Sequence[Tensor | None] = [None] * len(call.inputs)
        if grads is not None and call.inputs:
            input_grads = vjp([call.result], call.inputs, [grads])
        if receiver and grads is not None and layout is not None:
            found = _sample_grads(call, ctx.function_name, grads, layout)
            for edge, weight_grads in zip(edges, found, strict=True):
                if weight_grads is not None:
                    receiver.deliver(edge, SlowGrad(weight_grads))
        return None, None, *input_grads, *[None] * len(edges)


def adopt(
    channel: int,
    name: str,
    number: int,
    call: Call,
    inputs: Sequence[Tensor],
    weights: Sequence[Tensor],
) -> Tensor:
    """Returns result `number` of the function `name`, with a site as its autograd node."""
    output = Opaque.apply(call, name, *inputs, *weights)
    kind: Hashable = name, number
    return contract.describe(
        output,
        channel,
        kind,
        weights,
        row_axes=output.dim(),
        on_data=True,
        first_weight=len(inputs),
    )
