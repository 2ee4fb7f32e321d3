"""The site for every broadcast: it expands a weight, and so sees its gradient before the sum."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fastdp._engine.rows import layouts
from fastdp._engine.rows.layouts import Layout
from fastdp._engine.sample_grads.base import KeptGrad, SampleGrad, SlowGrad
from fastdp._engine.sample_grads.ragged import by_sample
from fastdp._engine.sample_grads.shared import Part, in_part
from fastdp._engine.sites import contract
from fastdp.kernels.numerics import wide


class OwnRowsGrad(SlowGrad):
    """The sample grad of an operand with rows for each sample: gᵢ is zero outside sample i's rows.

    The gradients are B times the operand, so they are made late. `grid` has its elements' owners.
    """

    def __init__(self, grads: Tensor, grid: Tensor, samples: range) -> None:
        super().__init__(grads)
        self._grid, self._samples = grid, samples

    def chunk(self, samples: slice) -> SampleGrad:
        return OwnRowsGrad(self.tensors[0], self._grid, self._samples[samples])

    def kept(self) -> KeptGrad:
        return SlowGrad(layouts.own_parts(self.tensors[0], self._grid, self._samples))


def keeps_rows(node: Any) -> bool:
    """Whether the operand already had the axes that hold the samples."""
    rows = slice(node.layout.axis, node.layout.axis + node.layout.axes)
    return node.padded[rows] == node.shape[rows] != (1,)


def _summed(grads: Tensor, padded: Sequence[int], but: Sequence[int] = ()) -> Tensor:
    """Sums `grads` over the axes that were broadcast, except for the axes `but`."""
    axes = [i for i, size in enumerate(padded) if size != grads.shape[i] and i not in but]
    return grads.sum(axes, keepdim=True, dtype=wide(grads.dtype)) if axes else grads


def _partly_broadcast(rows: Tensor, layout: Layout, ctx: Any) -> KeptGrad:
    """For an operand with some of the rows' axes, as a position table has for packed sequences."""
    span = slice(layout.axis, layout.axis + layout.axes)
    count = math.prod(ctx.padded[span])
    places = torch.arange(count, device=rows.device).view(ctx.padded[span]).expand(ctx.shape[span])
    slots = (layout.segments().on(rows.device) + 1) * count + places.flatten()
    grads = rows.new_zeros((layout.samples + 1) * count, *rows.shape[1:], dtype=wide(rows.dtype))
    grads = grads.index_add_(0, slots, rows.to(grads.dtype)).unflatten(0, (-1, count))[1:]
    return KeptGrad(grads.movedim(1, 1 + layout.axis).reshape(layout.samples, *ctx.operand))


def _sample_grad(ctx: Any, grads: Tensor, layout: Layout) -> SampleGrad:
    if layout.samples == 1:
        return KeptGrad(_summed(grads, ctx.padded).reshape(1, *ctx.operand))
    if keeps_rows(ctx):
        grid = layouts.grid_of(layout, ctx.shape)
        grid = grid.view(grid.shape[grid.dim() - len(ctx.operand) :])
        own = _summed(grads, ctx.padded).reshape(ctx.operand)
        return OwnRowsGrad(own, grid, range(layout.samples))
    axes = range(layout.axis, layout.axis + layout.axes)
    rows = layouts.rows_first(_summed(grads, ctx.padded, but=axes), layout)
    if any(ctx.padded[axis] != 1 for axis in axes):
        return _partly_broadcast(rows, layout, ctx)
    return by_sample(KeptGrad(rows.reshape(len(rows), *ctx.operand)), layout)


def _deliver(ctx: Any, receiver: contract.Receiver, sample_grad: SampleGrad) -> None:
    (edge,) = ctx.next_functions
    if ctx.part is not None:
        sample_grad = in_part(sample_grad.kept(), ctx.part, edge[0].variable.shape)
    receiver.deliver(edge, sample_grad)


@contract.site_function
class Expansion(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weight: Tensor, part: Part | None, shape: Sequence[int]) -> Tensor:
        ctx.whole, weight = weight.shape, weight if part is None else part.of(weight)
        ctx.expands_whole = weight.numel() == ctx.whole.numel()
        output = weight.expand(shape).detach()
        ctx.part, ctx.operand = part, weight.shape
        ctx.padded = (1,) * (output.dim() - weight.dim()) + weight.shape
        ctx.set_materialize_grads(False)
        return output

    @staticmethod
    def backward(ctx: Any, grads: Tensor | None) -> tuple[Tensor | None, None, None]:
        receiver, (grads, layout, pulled) = contract.enter(ctx, grads)
        if receiver is None:
            return None, None, None
        if pulled is not None:
            pulled = _summed(pulled, (len(pulled), *ctx.padded))
            _deliver(ctx, receiver, KeptGrad(pulled.reshape(len(pulled), *ctx.operand)))
        if grads is not None and receiver.passes_on(ctx):
            return _summed(grads, ctx.padded).reshape(ctx.whole), None, None
        if grads is None or layout is None:
            return None, None, None
        _deliver(ctx, receiver, _sample_grad(ctx, grads, layout))
        return None, None, None


def expand(
    channel: int, weight: Tensor, part: Part | None, shape: Sequence[int], on_data: bool
) -> Tensor:
    """Returns `weight.expand(shape)`, with a site as its autograd node."""
    output = Expansion.apply(weight, part, shape)
    kind: Any = (Expansion, type(weight.grad_fn))
    return contract.describe(
        output, channel, kind, [weight], row_axes=output.dim(), on_data=on_data, first_weight=0
    )
