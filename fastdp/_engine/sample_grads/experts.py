"""The sample grad of a mixture of experts' weights `[E,p,d]`, whose rows are sorted by expert."""

from typing import NamedTuple

import torch
from torch import Tensor

from fastdp._engine.rows.layouts import Segments
from fastdp._engine.rows.ownership import NOBODY
from fastdp._engine.sample_grads.base import KeptGrad, SampleGrad, SlowGrad
from fastdp._engine.sample_grads.cancelling import FactoredGrad
from fastdp._engine.sample_grads.routes import most_ghost_rows
from fastdp.ops.formed import segment_formed
from fastdp.ops.segments import segment_norms, segment_products


class ExpertRows(NamedTuple):
    """A `[n,1,d]` and G `[n,1,p]`. Expert e has the rows up to `ends[e]`; later ones have none."""

    a: Tensor
    g: Tensor
    ends: Tensor


class ExpertsGrad(FactoredGrad):
    """gᵢ[e] = GᵀA over sample i's rows at expert e. They are few, which suits the ghost norm."""

    def __init__(self, by_row: ExpertRows, rows: Segments) -> None:
        super().__init__(by_row.a, by_row.g)
        self._by_row, self._rows, self._samples = by_row, rows, len(rows.counts)
        # One segment for each expert and sample.
        device, experts = by_row.a.device, len(by_row.ends)
        places = torch.arange(len(by_row.a), device=device)
        expert, owners = torch.searchsorted(by_row.ends.long(), places, right=True), rows.on(device)
        keys = (expert * self._samples + owners).masked_fill_(owners == NOBODY, -1)
        keys, self._order = keys.sort(stable=True)
        starts = torch.arange(experts * self._samples + 1, device=device)
        self._bounds = torch.searchsorted(keys, starts)

    @property
    def bytes_per_sample(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors) // self._samples

    def chunk(self, samples: slice) -> SampleGrad:
        return ExpertsGrad(self._by_row, self._rows.chunk(samples))

    def kept(self) -> KeptGrad:
        a, g = self.tensors
        grads = segment_products(a, g, self._order, self._bounds)
        return SlowGrad(grads.unflatten(0, (-1, self._samples)).transpose(0, 1).contiguous())

    def marked_norms(self) -> Tensor:
        a, g = self.tensors
        longest = most_ghost_rows(a.shape[2], g.shape[2])
        marked = segment_norms(a, g, self._order, self._bounds, longest).view(-1, self._samples)
        total = marked.abs().sum(0)
        return torch.where((marked < 0).any(0), -total, total)

    def formed(self, factors: Tensor, out: Tensor | None = None) -> Tensor:
        (a, g), by_row = self.tensors, self._rows.of_each_row(factors)
        result = segment_formed(a, g, self._order, self._bounds, by_row, out)
        return result.view(-1, self._samples).sum(0) if out is None else out

    def clipped_sum(self, factors: Tensor) -> Tensor:
        a, g = self.tensors
        bounds = self._bounds[:: self._samples]
        return segment_products(a, g, self._order, bounds, self._rows.of_each_row(factors))

    def accumulate(self, out: Tensor, factors: Tensor) -> None:
        out.add_(self.clipped_sum(factors))
