"""Joins batch-first sample grads of one parameter, so that its norm has their cross terms."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fastdp._engine.sample_grads.base import KeptGrad, SampleGrad, SlowGrad
from fastdp._engine.sample_grads.factored import (
    EmbeddingGrad,
    LinearGrad,
    MaskedGrad,
    OutputLayerGrad,
)
from fastdp._engine.sample_grads.routes import SLOW
from fastdp.kernels import numerics
from fastdp.kernels.numerics import wide
from fastdp.ops import tensor_cores


class TiedGrad(SampleGrad):
    """Of a weight that serves an embedding without padding and a linear layer that is not kept."""

    def __init__(self, embedding: SampleGrad, linear: Any) -> None:
        super().__init__(*embedding.tensors, *linear.tensors)
        self.embedding, self.linear, self.route = embedding, linear, linear.route

    def kept(self) -> KeptGrad:
        return KeptGrad(self.embedding.kept().tensors[0] + self.linear.kept().tensors[0])

    def measured(self) -> tuple[Tensor, SampleGrad]:
        (lookups, embedding), (outputs, linear) = self.embedding.measured(), self.linear.measured()
        ids, rows = embedding.tensors
        cross = self.linear.cross_terms(ids, rows)
        widths = rows.shape[2], embedding.settings[0]
        squares = numerics.of_tied(lookups, outputs, cross, linear.cancelled(), widths)
        return squares, TiedGrad(embedding, linear)

    def clipped_sum(self, factors: Tensor) -> Tensor:
        total = self.linear.clipped_sum(factors)
        self.embedding.accumulate(total, factors)
        return total

    def accumulate(self, out: Tensor, factors: Tensor) -> None:
        self.linear.accumulate(out, factors)
        self.embedding.accumulate(out, factors)


def _along_rows(parts: Sequence[Sequence[Tensor]]) -> list[Tensor]:
    if len(parts) == 1:
        return list(parts[0])
    return [torch.cat(tensors, 1) for tensors in zip(*parts, strict=True)]


def in_full(sample_grads: Sequence[SampleGrad]) -> KeptGrad:
    """Adds up the gradients themselves."""
    slow, total = False, None
    for sample_grad in sample_grads:
        kept = sample_grad.kept()
        slow |= SLOW in (sample_grad.route, kept.route) or isinstance(sample_grad, MaskedGrad)
        grads = kept.tensors[0]
        total = grads.to(wide(grads.dtype)) if total is None else total + grads
    assert total is not None
    return (SlowGrad if slow else KeptGrad)(total)


def merge(
    sample_grads: Sequence[SampleGrad], wanted: str | None, *, may_keep_tied: bool = False
) -> SampleGrad:
    """Returns the sum of `sample_grads` as one, on the `wanted` route or the cheapest."""
    if len(sample_grads) == 1:
        return sample_grads[0].routed(wanted)
    linears = [
        sample_grad for sample_grad in sample_grads if isinstance(sample_grad, OutputLayerGrad)
    ]
    lookups = [
        sample_grad for sample_grad in sample_grads if isinstance(sample_grad, EmbeddingGrad)
    ]
    if len(linears) + len(lookups) < len(sample_grads):
        return in_full(sample_grads)
    if len(linears) > 1:
        linears = [LinearGrad(*_along_rows([one.in_memory().tensors for one in linears]))]
    if not lookups:
        return linears[0].routed(wanted)
    rows = _along_rows([lookup.without_padding() for lookup in lookups])
    embedding = EmbeddingGrad(*rows, settings=(lookups[0].settings[0], -1))
    if not linears:
        return embedding
    (linear,) = linears
    if not isinstance(linear, LinearGrad):
        return TiedGrad(embedding, linear)
    # In fp32, a batch's gradients of a whole vocabulary would be too much to hold.
    can_keep = may_keep_tied or tensor_cores.serve(linear.tensors[0])
    routed = linear.routed(wanted, can_keep)
    if not isinstance(routed, KeptGrad):
        return TiedGrad(embedding, routed)
    tensor_cores.tied_add_lookups_(routed.tensors[0], *rows)
    return KeptGrad(routed.tensors[0])
