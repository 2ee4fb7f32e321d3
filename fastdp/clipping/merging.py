"""One record for all uses of a parameter, so that its norm has their cross terms."""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from fastdp.clipping.records import (
    EmbeddingRecord,
    KeptRecord,
    LinearRecord,
    MaskedRecord,
    OutputRecord,
    Record,
    SlowRecord,
    row_squares,
)
from fastdp.clipping.routes import SLOW
from fastdp.kernels import numerics
from fastdp.kernels.numerics import wide
from fastdp.ops import tensor_cores


class Part(NamedTuple):
    """A contiguous run of a parameter's elements, such as the query rows of a packed projection."""

    start: int
    shape: tuple[int, ...]

    @property
    def stop(self) -> int:
        return self.start + math.prod(self.shape)

    def of(self, whole: Tensor) -> Tensor:
        return whole.view(-1)[self.start : self.stop].view(self.shape)


class PartsRecord(Record):
    """Records of parts that do not overlap, so that their squared norms add up."""

    def __init__(self, parts: dict[Part, Record], shape: tuple[int, ...]) -> None:
        super().__init__(*(tensor for record in parts.values() for tensor in record.tensors))
        self.parts, self.shape = parts, shape
        routes = [record.route for record in parts.values()]
        self.route = SLOW if SLOW in routes else routes[0]

    def kept(self) -> KeptRecord:
        like = self.tensors[-1]
        grads = like.new_zeros(len(like), math.prod(self.shape), dtype=wide(like.dtype))
        for part, record in self.parts.items():
            grads[:, part.start : part.stop] = record.kept().tensors[0].reshape(len(like), -1)
        return KeptRecord(grads.view(len(like), *self.shape))

    def squared_norms(self) -> Tensor:
        return torch.stack([record.squared_norms() for record in self.parts.values()]).sum(0)

    def clipped_sum(self, factors: Tensor) -> Tensor:
        total = factors.new_zeros(self.shape)
        self.accumulate(total, factors)
        return total

    def accumulate(self, out: Tensor, factors: Tensor) -> None:
        if not out.is_contiguous():
            out.add_(self.clipped_sum(factors))
            return
        for part, record in self.parts.items():
            record.accumulate(part.of(out), factors)


def in_part(record: Record, part: Part, shape: tuple[int, ...]) -> Record:
    """`record`, which is of `part`, as one of the whole parameter."""
    if type(record) is KeptRecord and part.stop - part.start == math.prod(shape):
        grads = record.tensors[0]
        return KeptRecord(grads.reshape(len(grads), *shape))
    return PartsRecord({part: record}, shape)


class TiedRecord(Record):
    """An embedding without padding and a linear layer, factored or kept, with one weight."""

    def __init__(self, embedding: Record, linear: Record) -> None:
        super().__init__(*embedding.tensors, *linear.tensors)
        self.embedding, self.linear, self.route = embedding, linear, linear.route

    def kept(self) -> KeptRecord:
        return KeptRecord(self.embedding.kept().tensors[0] + self.linear.kept().tensors[0])

    def squared_norms(self) -> Tensor:
        (ids, g), linear = self.embedding.tensors, self.linear
        lookups, outputs = self.embedding.squared_norms(), linear.squared_norms()
        # The two layers may cancel each other, which neither one's own margin allows for.
        if isinstance(linear, OutputRecord):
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


def _in_full(records: Sequence[Record]) -> KeptRecord:
    slow, total = False, None
    for record in records:
        kept = record.kept()
        slow |= SLOW in (record.route, kept.route) or isinstance(record, MaskedRecord)
        grads = kept.tensors[0]
        total = grads.to(wide(grads.dtype)) if total is None else total + grads
    assert total is not None
    return (SlowRecord if slow else KeptRecord)(total)


def _merge_parts(records: Sequence[Record], shape: tuple[int, ...], wanted: str | None) -> Record:
    by_part: dict[Part, list[Record]] = {}
    for record in records:
        parts = record.parts if isinstance(record, PartsRecord) else {Part(0, shape): record}
        for part, inner in parts.items():
            by_part.setdefault(part, []).append(inner)
    if any(left.stop > right.start for left, right in pairwise(sorted(by_part))):
        return _in_full(records)
    return PartsRecord({part: merge(group, wanted) for part, group in by_part.items()}, shape)


def merge(records: Sequence[Record], wanted: str | None) -> Record:
    """The sum of `records`, on its route."""
    for record in records:
        if isinstance(record, PartsRecord):
            return _merge_parts(records, record.shape, wanted)
    if len(records) == 1:
        return records[0].routed(wanted)
    linears = [record for record in records if isinstance(record, OutputRecord)]
    lookups = [record for record in records if isinstance(record, EmbeddingRecord)]
    if len(linears) + len(lookups) < len(records):
        return _in_full(records)
    if len(linears) > 1:
        linears = [LinearRecord(*_along_rows([one.in_memory().tensors for one in linears]))]
    if not lookups:
        return linears[0].routed(wanted)
    rows = _along_rows([lookup.without_padding() for lookup in lookups])
    embedding = EmbeddingRecord(*rows, settings=(lookups[0].settings[0], -1))
    if not linears:
        return embedding
    (linear,) = linears
    if not isinstance(linear, LinearRecord):
        return TiedRecord(embedding, linear)
    # In fp32, the gradients of a whole vocabulary would be too much to hold.
    return TiedRecord(embedding, linear.routed(wanted, tensor_cores.serve(linear.tensors[0])))
