"""Sample grads of rows that are listed with their owners. Time and memory follow the rows."""

from collections.abc import Callable, Iterable, Sequence

import torch
from torch import Tensor

from fastdp import ops
from fastdp._engine.rows.layouts import Layout, Regular, Segments
from fastdp._engine.sample_grads import joined
from fastdp._engine.sample_grads.base import KeptGrad, SampleGrad, SlowGrad
from fastdp._engine.sample_grads.cancelling import FactoredGrad
from fastdp._engine.sample_grads.experts import ExpertRows, ExpertsGrad
from fastdp._engine.sample_grads.factored import (
    BiasGrad,
    EmbeddingGrad,
    LinearGrad,
    OutputLayerGrad,
)
from fastdp._engine.sample_grads.routes import (
    GHOST,
    KEEP,
    SLOW,
    Costs,
    choose_route,
    most_ghost_rows,
)
from fastdp._engine.transfers import queued_to
from fastdp.kernels.buckets import buckets, padded
from fastdp.kernels.numerics import wide
from fastdp.ops.formed import segment_formed
from fastdp.ops.segments import segment_norms, segment_products


def by_sample(by_row: SampleGrad | ExpertRows, layout: Layout) -> SampleGrad:
    """Adds up the rows of each sample, given one gradient for each row of the layout."""
    if isinstance(by_row, ExpertRows):
        return ExpertsGrad(by_row, layout.segments())
    if isinstance(layout, Regular):
        return by_row if layout.one_row_each else by_row.grouped(layout)
    if isinstance(by_row, KeptGrad | BiasGrad):
        grads = by_row.kept().tensors[0]
        sums = grads.new_zeros(layout.samples + 1, *grads.shape[1:], dtype=wide(grads.dtype))
        # The first takes the rows of nobody.
        sums.index_add_(0, layout.rows.on(grads.device) + 1, grads.to(sums.dtype))
        return KeptGrad(sums[1:])
    if isinstance(by_row, OutputLayerGrad):
        return RaggedLinearGrad(by_row.in_memory(), layout.rows)
    return RaggedGrad([(by_row, layout.rows)])


class BucketedGrad(SampleGrad):
    """One batch-first sample grad for each group of samples that have about as many rows."""

    def __init__(self, parts: Sequence[tuple[Tensor, SampleGrad]], samples: int) -> None:
        super().__init__(*(tensor for _, part in parts for tensor in part.tensors))
        self.parts, self.samples, self.route = parts, samples, parts[0][1].route

    @property
    def bytes_per_sample(self) -> int:
        held = sum(len(numbers) * part.bytes_per_sample for numbers, part in self.parts)
        return held // self.samples

    def map(self, change: Callable[[SampleGrad], SampleGrad]) -> "BucketedGrad":
        return BucketedGrad([(numbers, change(part)) for numbers, part in self.parts], self.samples)

    def chunk(self, samples: slice) -> SampleGrad:
        return self.kept().chunk(samples)

    def masked(self, mask: Tensor) -> SampleGrad:
        return self.map(lambda part: part.masked(mask))

    def _together(self, results: Iterable[Tensor]) -> Tensor:
        """Puts the parts' results in the order of the samples."""
        total = None
        for (numbers, _), own in zip(self.parts, results, strict=True):
            if total is None:
                total = own.new_zeros(self.samples, *own.shape[1:], dtype=wide(own.dtype))
            total.index_copy_(0, numbers, own.to(total.dtype))
        assert total is not None
        return total

    def kept(self) -> KeptGrad:
        is_slow = self.route == SLOW or isinstance(self.parts[0][1], EmbeddingGrad)
        grads = self._together(part.kept().tensors[0] for _, part in self.parts)
        return (SlowGrad if is_slow else KeptGrad)(grads)

    def measured(self) -> tuple[Tensor, SampleGrad]:
        found = [(numbers, *part.measured()) for numbers, part in self.parts]
        parts = [(numbers, part) for numbers, _, part in found]
        return self._together(squares for _, squares, _ in found), BucketedGrad(parts, self.samples)

    def clipped_sum(self, factors: Tensor) -> Tensor:
        (numbers, first), *others = self.parts
        total = first.clipped_sum(factors[numbers])
        for numbers, part in others:
            part.accumulate(total, factors[numbers])
        return total

    def accumulate(self, out: Tensor, factors: Tensor) -> None:
        for numbers, part in self.parts:
            part.accumulate(out, factors[numbers])


class RaggedGrad(SampleGrad):
    """A parameter's uses, each with a gradient for each row. Routing pads them in buckets."""

    def __init__(self, uses: Sequence[tuple[SampleGrad, Segments]]) -> None:
        super().__init__(*(tensor for by_row, _ in uses for tensor in by_row.tensors))
        self.uses, self.samples = uses, len(uses[0][1].counts)

    @property
    def bytes_per_sample(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors) // self.samples

    def bucketed(self, wanted: str | None) -> BucketedGrad:
        device, parts = self.tensors[-1].device, []
        lengths = [sum(each) for each in zip(*(rows.counts for _, rows in self.uses), strict=True)]
        for bucket in buckets(lengths) or [[0]]:
            numbers, grouped = queued_to(torch.tensor(bucket, device="cpu"), device), []
            for by_row, rows in self.uses:
                longest = max(1, *(rows.counts[number] for number in bucket))
                picked = (padded(x, *rows.sorted(device), numbers, longest) for x in by_row.tensors)
                batch = by_row.with_tensors(*(x.flatten(0, 1) for x in picked))
                grouped.append(batch.grouped(Regular(0, len(bucket), 1, longest)))
            parts.append((numbers, joined.merge(grouped, wanted, may_keep_tied=True)))
        return BucketedGrad(parts, self.samples)

    def routed(self, wanted: str | None) -> SampleGrad:
        return self.bucketed(wanted)

    def chunk(self, samples: slice) -> SampleGrad:
        return RaggedGrad([(by_row, rows.chunk(samples)) for by_row, rows in self.uses])

    def masked(self, mask: Tensor) -> SampleGrad:
        return self.bucketed(GHOST).masked(mask)

    def kept(self) -> KeptGrad:
        return self.bucketed(GHOST).kept()

    def measured(self) -> tuple[Tensor, SampleGrad]:
        return self.bucketed(None).measured()

    def clipped_sum(self, factors: Tensor) -> Tensor:
        return self.bucketed(None).clipped_sum(factors)

    def accumulate(self, out: Tensor, factors: Tensor) -> None:
        self.bucketed(None).accumulate(out, factors)


class RaggedLinearGrad(FactoredGrad, RaggedGrad):
    """A linear layer's, which the segment ops take as it is. Tensors: A `[n,T,d]`, G `[n,T,p]`."""

    def __init__(self, by_row: SampleGrad, rows: Segments) -> None:
        super().__init__([(by_row, rows)])
        self._rows, (a, g) = rows, by_row.tensors
        self._ghost_rows = most_ghost_rows(a.shape[2], g.shape[2])

    def routed(self, wanted: str | None) -> SampleGrad:
        a, g = self.tensors
        (_, each, d), p = a.shape, g.shape[2]
        lengths = [each * count for count in self._rows.counts]
        rows, kept_bytes = sum(lengths), self.samples * d * p * wide(a.dtype).itemsize
        # Of the whole batch. On the other routes, each sample takes the one that suits its length.
        gram_work, held_bytes = sum(n * n for n in lengths) * (d + p), rows * (d + p) * a.itemsize
        costs = Costs(gram_work, rows * d * p, held_bytes, kept_bytes)
        self.route = wanted or choose_route(costs, can_stream=True)
        if wanted is not None:
            self._ghost_rows = rows if wanted == GHOST else 0
        return self.kept() if self.route == KEEP else self

    def transposed(self) -> "RaggedLinearGrad":
        return RaggedLinearGrad(LinearGrad(*reversed(self.tensors)), self._rows)

    def chunk(self, samples: slice) -> SampleGrad:
        return RaggedLinearGrad(LinearGrad(*self.tensors), self._rows.chunk(samples))

    def kept(self) -> KeptGrad:
        a, g = self.tensors
        return KeptGrad(segment_products(a, g, *self._rows.sorted(a.device)))

    def marked_norms(self) -> Tensor:
        a, g = self.tensors
        return segment_norms(a, g, *self._rows.sorted(a.device), self._ghost_rows)

    def formed(self, factors: Tensor, out: Tensor | None = None) -> Tensor:
        (a, g), outs = self.tensors, None if out is None else out[None]
        order, bounds = self._rows.sorted(a.device)
        return segment_formed(a, g, order, bounds, self._rows.of_each_row(factors), outs)

    def clipped_sum(self, factors: Tensor) -> Tensor:
        a, g = self.tensors
        return ops.linear_clipped_sum(a, g, self._rows.of_each_row(factors))

    def accumulate(self, out: Tensor, factors: Tensor) -> None:
        a, g = self.tensors
        ops.linear_clip_accumulate_(out, a, g, self._rows.of_each_row(factors))


def _one_after_another(
    uses: Sequence[tuple[Sequence[Tensor], Segments]],
) -> tuple[list[Tensor], Segments]:
    """Joins the tensors `[n,T,...]` of several uses as `[Σ n·T, 1, ...]`, with their segments."""
    if len(uses) == 1:
        return list(uses[0][0]), uses[0][1]
    device, lengths = uses[0][0][-1].device, [tensors[0].shape[1] for tensors, _ in uses]
    parts = zip(*(tensors for tensors, _ in uses), strict=True)
    joint = [torch.cat([x.flatten(0, 1) for x in same]).unsqueeze(1) for same in parts]
    owners, counts = [], torch.zeros(len(uses[0][1].counts), dtype=torch.int64, device="cpu")
    for (_, rows), length in zip(uses, lengths, strict=True):
        owners.append(rows.on(device).repeat_interleave(length))
        counts += length * torch.tensor(rows.counts, device="cpu")
    return joint, Segments(torch.cat(owners), counts.tolist())


def merge(sample_grads: Sequence[SampleGrad], wanted: str | None) -> SampleGrad:
    """`joined.merge` for several sample grads, of which some are a `RaggedGrad`."""
    samples = next(one.samples for one in sample_grads if isinstance(one, RaggedGrad))
    own_rows, linears, lookups = Regular(0, samples).segments(), [], []
    for one in sample_grads:
        for by_row, rows in one.uses if isinstance(one, RaggedGrad) else [(one, own_rows)]:
            if isinstance(by_row, OutputLayerGrad):
                linears.append((by_row.in_memory().tensors, rows))
            elif isinstance(by_row, EmbeddingGrad):
                lookups.append((by_row.without_padding(), rows))
                settings = (by_row.settings[0], -1)
            else:
                return joined.in_full(sample_grads)
    uses: list[tuple[SampleGrad, Segments]] = []
    if linears:
        tensors, rows = _one_after_another(linears)
        uses.append((LinearGrad(*tensors), rows))
    if not lookups:
        return RaggedLinearGrad(*uses[0]).routed(wanted)
    tensors, rows = _one_after_another(lookups)
    return RaggedGrad([*uses, (EmbeddingGrad(*tensors, settings=settings), rows)]).routed(wanted)
