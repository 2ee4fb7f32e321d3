"""Joins batch-first sample grads of one parameter, so that its norm has their cross terms."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fastdp._engine.sample_grads.base import KeptGrad, SampleGrad, SlowGrad
from fastdp._engine.sample_grads.factored import (
    EmbeddingGrad,
    LinearGrad,
    MaskedGrad,
    OutputLayerGrad,
    row_squares,
)
from fastdp._engine.sample_grads.routes import SLOW
from fastdp.kernels import numerics
from fastdp.kernels.numerics import wide
from fastdp.ops import tensor_cores


class TiedGrad(SampleGrad):
    """Of one weight that serves an embedding without padding and a linear layer."""

    def __init__(self, embedding: SampleGrad, linear: SampleGrad) -> None:
        super().__init__(*embedding.tensors, *linear.tensors)
        self.embedding, self.linear, self.route = embedding, linear, linear.route

    def kept(self) -> KeptGrad:
        return KeptGrad(self.embedding.kept().tensors[0] + self.linear.kept().tensors[0])

    def squared_norms(self) -> Tensor:
        (ids, g), linear = self.embedding.tensors, self.linear
        lookups, outputs = self.embedding.squared_norms(), linear.squared_norms()
        # The two layers may cancel each other, which neither one's own margin allows for.
        if isinstance(linear, OutputLayerGrad):
            total, (rows, d, p) = lookups + outputs + linear.cross_terms(ids, g), linear.sizes
            s = row_squares(g).sqrt().sum(1) + linear.magnitudes()
            truncating = tensor_cores.serve(linear.tensors[0])
            return numerics.with_ghost_margin(total, s, rows + g.shape[1], d, p, truncating)
        grads = linear.tensors[0]
        products, row_norms = tensor_cores.tied_kept_terms(ids, g, grads)
        total, s = lookups + outputs + 2 * products.sum(1), row_norms.sum(1)
        # The kept gradient is summed as it is stored, so it counts as one row and the lookups as
        # another. The lookups' rows may still cancel within the cross term.
        _, p, d = grads.shape
        total = numerics.with_ghost_margin(total, lookups.sqrt() + outputs.sqrt(), 2, d, p)
        return numerics.with_base_margin(total, 2 * s * outputs.sqrt())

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
    return TiedGrad(embedding, linear.routed(wanted, can_keep))
