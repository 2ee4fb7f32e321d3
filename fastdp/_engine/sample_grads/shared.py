"""Merges the sample grads of all uses of a parameter, so that its norm has their cross terms."""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from fastdp._engine.sample_grads import joined, ragged
from fastdp._engine.sample_grads.base import KeptGrad, SampleGrad
from fastdp._engine.sample_grads.routes import SLOW
from fastdp.kernels.numerics import wide


class Part(NamedTuple):
    """A contiguous run of a parameter's elements, such as the query rows of a packed projection."""

    start: int
    shape: tuple[int, ...]

    @property
    def stop(self) -> int:
        return self.start + math.prod(self.shape)

    def of(self, whole: Tensor) -> Tensor:
        return whole.view(-1)[self.start : self.stop].view(self.shape)


class PartsGrad(SampleGrad):
    """Sample grads of parts that do not overlap, so that their squared norms add up."""

    def __init__(self, parts: dict[Part, SampleGrad], shape: tuple[int, ...]) -> None:
        super().__init__(
            *(tensor for sample_grad in parts.values() for tensor in sample_grad.tensors)
        )
        self.parts, self.shape = parts, shape
        routes = [sample_grad.route for sample_grad in parts.values()]
        self.route = SLOW if SLOW in routes else routes[0]

    @property
    def bytes_per_sample(self) -> int:
        return sum(sample_grad.bytes_per_sample for sample_grad in self.parts.values())

    def kept(self) -> KeptGrad:
        grads = None
        for part, sample_grad in self.parts.items():
            own = sample_grad.kept().tensors[0]
            if grads is None:
                grads = own.new_zeros(len(own), math.prod(self.shape), dtype=wide(own.dtype))
            grads[:, part.start : part.stop] = own.reshape(len(own), -1)
        assert grads is not None
        return KeptGrad(grads.view(len(grads), *self.shape))

    def measured(self) -> tuple[Tensor, SampleGrad]:
        squares, parts = zip(*(one.measured() for one in self.parts.values()), strict=True)
        by_part = dict(zip(self.parts, parts, strict=True))
        return torch.stack(squares).sum(0), PartsGrad(by_part, self.shape)

    def clipped_sum(self, factors: Tensor) -> Tensor:
        total = factors.new_zeros(self.shape)
        self.accumulate(total, factors)
        return total

    def accumulate(self, out: Tensor, factors: Tensor) -> None:
        if not out.is_contiguous():
            out.add_(self.clipped_sum(factors))
            return
        for part, sample_grad in self.parts.items():
            sample_grad.accumulate(part.of(out), factors)


def in_part(sample_grad: SampleGrad, part: Part, shape: tuple[int, ...]) -> SampleGrad:
    """Returns the sample grad of one `part` as that of the whole parameter."""
    if type(sample_grad) is KeptGrad and part.stop - part.start == math.prod(shape):
        grads = sample_grad.tensors[0]
        return KeptGrad(grads.reshape(len(grads), *shape))
    return PartsGrad({part: sample_grad}, shape)


def _merge_parts(
    sample_grads: Sequence[SampleGrad], shape: tuple[int, ...], wanted: str | None
) -> SampleGrad:
    by_part: dict[Part, list[SampleGrad]] = {}
    for sample_grad in sample_grads:
        parts = (
            sample_grad.parts
            if isinstance(sample_grad, PartsGrad)
            else {Part(0, shape): sample_grad}
        )
        for part, inner in parts.items():
            by_part.setdefault(part, []).append(inner)
    if any(left.stop > right.start for left, right in pairwise(sorted(by_part))):
        return joined.in_full(sample_grads)
    return PartsGrad({part: merge(group, wanted) for part, group in by_part.items()}, shape)


def merge(sample_grads: Sequence[SampleGrad], wanted: str | None) -> SampleGrad:
    """Returns the sum of `sample_grads` as one, on the `wanted` route or the cheapest."""
    for sample_grad in sample_grads:
        if isinstance(sample_grad, PartsGrad):
            return _merge_parts(sample_grads, sample_grad.shape, wanted)
    if len(sample_grads) > 1 and any(isinstance(one, ragged.RaggedGrad) for one in sample_grads):
        return ragged.merge(sample_grads, wanted)
    return joined.merge(sample_grads, wanted)
