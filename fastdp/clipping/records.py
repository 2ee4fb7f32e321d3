"""Records: one parameter's per-sample gradients at one site, in the cheapest form to hold."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fastdp import ops
from fastdp.clipping.routes import GHOST, KEEP, STREAM, Costs, choose_route
from fastdp.kernels import numerics
from fastdp.kernels.geometry import ConvGeometry
from fastdp.kernels.numerics import wide


def _bytes_per_sample(tensor: Tensor) -> int:
    return tensor.nbytes // (tensor.shape[0] or 1)


class Record(ABC):
    """Tensors whose first axis is the sample, and integers: all that can cross a compiled graph."""

    route = GHOST

    def __init__(self, *tensors: Tensor, settings: Sequence[int] = ()) -> None:
        self.tensors = tensors
        self.settings = settings

    @property
    def bytes_per_sample(self) -> int:
        return sum(map(_bytes_per_sample, self.tensors))

    def routed(self, wanted: str | None) -> "Record":
        """This record on the `wanted` route if it has one such, or else on the cheapest."""
        return self

    @abstractmethod
    def kept(self) -> "KeptRecord":
        """The same gradients, in full."""

    @abstractmethod
    def squared_norms(self) -> Tensor: ...

    @abstractmethod
    def clipped_sum(self, factors: Tensor) -> Tensor: ...

    @abstractmethod
    def accumulate(self, out: Tensor, factors: Tensor) -> None: ...


class KeptRecord(Record):
    """Gradients `[B, *parameter.shape]`, and their squared norms if those came with them."""

    route = KEEP

    @property
    def bytes_per_sample(self) -> int:
        return _bytes_per_sample(self.tensors[0])

    def kept(self) -> "KeptRecord":
        return self

    def squared_norms(self) -> Tensor:
        return self.tensors[1] if len(self.tensors) > 1 else ops.kept_norms(self.tensors)[0]

    def clipped_sum(self, factors: Tensor) -> Tensor:
        return ops.kept_clipped_sums(self.tensors[:1], factors)[0]

    def accumulate(self, out: Tensor, factors: Tensor) -> None:
        ops.kept_clip_accumulate_([out], self.tensors[:1], factors)


class LinearRecord(Record):
    """Activations `[B,T,d]` and output gradients `[B,T,p]`."""

    def routed(self, wanted: str | None, can_keep: bool = True) -> Record:
        a, g = self.tensors
        (_, rows, d), p = a.shape, g.shape[2]
        if wanted is None or (wanted == KEEP and not can_keep):
            kept_bytes = d * p * wide(a.dtype).itemsize
            costs = Costs(rows * rows * (d + p), rows * d * p, self.bytes_per_sample, kept_bytes)
            wanted = choose_route(costs, can_stream=True, can_keep=can_keep)
        self.route = wanted
        return self.kept() if wanted == KEEP else self

    def kept(self) -> KeptRecord:
        return KeptRecord(*ops.linear_sample_grads(*self.tensors))

    def squared_norms(self) -> Tensor:
        a, g = self.tensors
        return (
            ops.linear_stream_norms(a, g) if self.route == STREAM else ops.linear_ghost_norms(a, g)
        )

    def clipped_sum(self, factors: Tensor) -> Tensor:
        a, g = self.tensors
        return ops.linear_clipped_sum(a, g, factors)

    def accumulate(self, out: Tensor, factors: Tensor) -> None:
        a, g = self.tensors
        ops.linear_clip_accumulate_(out, a, g, factors)


class ConvRecord(Record):
    """Input and output gradients; kernel size, stride, padding, dilation and groups, end to end."""

    @property
    def _geometry(self) -> tuple[Any, ...]:
        axes = self.tensors[0].dim() - 2
        per_axis = (tuple(self.settings[i * axes : (i + 1) * axes]) for i in range(4))
        return (*per_axis, self.settings[-1])

    def routed(self, wanted: str | None) -> Record:
        if wanted not in (GHOST, KEEP):
            x, g = self.tensors
            geometry = ConvGeometry(*self._geometry)
            rows = math.prod(g.shape[2:])
            size = math.prod(geometry.weight_shape(x.shape[1], g.shape[1]))
            gram_work = min(geometry.patch_gram_costs(x.shape)) + rows * rows * g.shape[1]
            kept_bytes = size * wide(x.dtype).itemsize
            costs = Costs(gram_work, rows * size, self.bytes_per_sample, kept_bytes)
            wanted = choose_route(costs, can_stream=False)
        return self.kept() if wanted == KEEP else self

    def kept(self) -> KeptRecord:
        x, g = self.tensors
        return KeptRecord(*ops.conv_sample_grads(x, g, *self._geometry))

    def squared_norms(self) -> Tensor:
        x, g = self.tensors
        return ops.conv_ghost_norms(x, g, *self._geometry)

    def clipped_sum(self, factors: Tensor) -> Tensor:
        x, g = self.tensors
        return ops.conv_clipped_sum(x, g, factors, *self._geometry)

    def accumulate(self, out: Tensor, factors: Tensor) -> None:
        x, g = self.tensors
        ops.conv_clip_accumulate_(out, x, g, factors, *self._geometry)


class EmbeddingRecord(Record):
    """Ids `[B,T]` and output gradients `[B,T,d]`; the vocabulary and the padding index or -1."""

    def without_padding(self) -> tuple[Tensor, Tensor]:
        ids, g = self.tensors
        return ids, torch.where((ids != self.settings[1])[..., None], g, 0)

    def kept(self) -> KeptRecord:
        ids, g = self.without_padding()
        return LinearRecord(g, F.one_hot(ids, self.settings[0]).to(g.dtype)).kept()

    def squared_norms(self) -> Tensor:
        ids, g = self.tensors
        return ops.embedding_norms(ids, g, self.settings[1])

    def clipped_sum(self, factors: Tensor) -> Tensor:
        ids, g = self.tensors
        return ops.embedding_clipped_sum(ids, g, factors, *self.settings)

    def accumulate(self, out: Tensor, factors: Tensor) -> None:
        ids, g = self.tensors
        ops.embedding_clip_accumulate_(out, ids, g, factors, self.settings[1])


class TiedRecord(Record):
    """An embedding and a linear layer with one weight."""

    def __init__(self, embedding: Record, linear: Record) -> None:
        super().__init__(*embedding.tensors, *linear.tensors)
        self.embedding, self.linear, self.route = embedding, linear, linear.route

    def kept(self) -> KeptRecord:
        return KeptRecord(self.embedding.kept().tensors[0] + self.linear.kept().tensors[0])

    def squared_norms(self) -> Tensor:
        ids, g, a, out_g = self.tensors
        cross = ops.tied_cross_terms(ids, g, a, out_g, self.embedding.settings[1])
        total = self.embedding.squared_norms() + self.linear.squared_norms() + cross
        # The two layers may cancel each other, which neither one's own margin allows for.
        d, p, rows = a.shape[2], out_g.shape[2], a.shape[1] + g.shape[1]
        s = numerics.magnitude(_row_squares(a), _row_squares(out_g), d, p)
        return numerics.with_ghost_margin(total, s + _row_squares(g).sqrt().sum(1), rows, d, p)

    def clipped_sum(self, factors: Tensor) -> Tensor:
        total = self.linear.clipped_sum(factors)
        self.embedding.accumulate(total, factors)
        return total

    def accumulate(self, out: Tensor, factors: Tensor) -> None:
        self.linear.accumulate(out, factors)
        self.embedding.accumulate(out, factors)


def _row_squares(rows: Tensor) -> Tensor:
    return ops.kept_norms([rows.flatten(0, 1)]).view(rows.shape[:2])


def _along_rows(parts: Sequence[Sequence[Tensor]]) -> list[Tensor]:
    if len(parts) == 1:
        return list(parts[0])
    return [torch.cat(tensors, 1) for tensors in zip(*parts, strict=True)]


def merge(records: Sequence[Record], wanted: str | None) -> Record:
    """One routed record for all uses of a parameter, so that its norm has their cross terms."""
    if len(records) == 1:
        return records[0].routed(wanted)
    linears = [record.tensors for record in records if isinstance(record, LinearRecord)]
    lookups = [record for record in records if isinstance(record, EmbeddingRecord)]
    if len(linears) + len(lookups) < len(records):
        first, *rest = (record.kept().tensors[0] for record in records)
        return KeptRecord(sum(rest, first.to(wide(first.dtype))))
    if not lookups:
        return LinearRecord(*_along_rows(linears)).routed(wanted)
    rows = _along_rows([lookup.without_padding() for lookup in lookups])
    embedding = EmbeddingRecord(*rows, settings=(lookups[0].settings[0], -1))
    if not linears:
        return embedding
    return TiedRecord(embedding, LinearRecord(*_along_rows(linears)).routed(wanted, can_keep=False))
