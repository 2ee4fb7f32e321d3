"""The site for every broadcast: it expands a weight, and so sees its gradient before the sum."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fastdp._engine.rows import layouts
from fastdp._engine.sample_grads.base import KeptGrad, SampleGrad, SlowGrad
from fastdp._engine.sample_grads.shared import Part, in_part
from fastdp._engine.sites import contract
from fastdp.kernels.numerics import wide


class OwnRowsGrad(SlowGrad):
    """The sample grad of an operand with rows for each sample: gᵢ is zero outside sample i's rows.

    Its tensor is the layout's masks. The gradients are B times the operand, so they are made late.
    """

    def __init__(self, grads: Tensor, axis: int, masks: Tensor) -> None:
        super().__init__(masks)
        self._grads, self._axis = grads, axis

    def kept(self) -> KeptGrad:
        return SlowGrad(layouts.rows_of(self._grads, self._axis, self.tensors[0]))


def keeps_rows(node: Any) -> bool:
    """Whether the operand already had the axis that holds the samples."""
    return node.padded[node.layout.axis] != 1


def _summed(grads: Tensor, padded: Sequence[int], but: int | None = None) -> Tensor:
    """Sums `grads` over the axes that were broadcast, except for axis `but`."""
    axes = [i for i, size in enumerate(padded) if size != grads.shape[i] and i != but]
    return grads.sum(axes, keepdim=True, dtype=wide(grads.dtype)) if axes else grads


def _deliver(ctx: Any, receiver: contract.Receiver, sample_grad: SampleGrad) -> None:
    (edge,) = ctx.next_functions
    if ctx.part is not None:
        sample_grad = in_part(sample_grad.kept(), ctx.part, edge[0].variable.shape)
    receiver.deliver(edge, sample_grad)


@contract.site_function
class Expansion(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weight: Tensor, part: Part | None, shape: Sequence[int]) -> Tensor:
        weight = weight if part is None else part.of(weight)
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
        if grads is not None and not ctx.direct and receiver.passes_on(ctx):
            return _summed(grads, ctx.padded).reshape(ctx.operand), None, None
        if grads is None or layout is None:
            return None, None, None
        sample_grad: SampleGrad
        if layout.samples == 1:
            sample_grad = KeptGrad(_summed(grads, ctx.padded).reshape(1, *ctx.operand))
        elif keeps_rows(ctx):
            missing = grads.dim() - len(ctx.operand)
            own = _summed(grads, ctx.padded).reshape(ctx.operand)
            sample_grad = OwnRowsGrad(own, layout.axis - missing, layouts.masks(layout))
        else:
            rows = _summed(grads, ctx.padded, but=layout.axis).movedim(layout.axis, 0)
            sample_grad = KeptGrad(rows.reshape(len(rows), *ctx.operand))
            sample_grad = sample_grad if layout.one_row_each else sample_grad.grouped(layout)
        _deliver(ctx, receiver, sample_grad)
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
