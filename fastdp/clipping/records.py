"""Records: one parameter's per-sample gradients at one site, in the cheapest form to hold."""

import copy
import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fastdp import ops
from fastdp.clipping.layouts import Layout, Regular
from fastdp.clipping.routes import (
    GHOST,
    KEEP,
    SLOW,
    STREAM,
    Costs,
    choose_on_tensor_cores,
    choose_route,
)
from fastdp.kernels import alignment, numerics
from fastdp.kernels.geometry import ConvGeometry
from fastdp.kernels.numerics import wide
from fastdp.ops import tensor_cores


def _bytes_per_sample(tensor: Tensor) -> int:
    return tensor.nbytes // (tensor.shape[0] or 1)


class Record(ABC):
    """Tensors whose first axis is the sample, and integers: all that can cross a compiled graph."""

    route = GHOST
    # Whether its tensors are a linear layer's A and G, which go to the grouped ops with others'.
    shares_launches = False

    def __init__(self, *tensors: Tensor, settings: Sequence[int] = ()) -> None:
        self.tensors = tensors
        self.settings = settings

    @property
    def bytes_per_sample(self) -> int:
        return sum(map(_bytes_per_sample, self.tensors))

    def routed(self, wanted: str | None) -> "Record":
        """This record on the `wanted` route if it has one such, or else on the cheapest."""
        return self

    def grouped(self, layout: Layout) -> "Record":
        """From one gradient for each row of the layout's axis to one for each sample."""
        return self._with(*(layout.by_sample(tensor).flatten(1, 2) for tensor in self.tensors))

    def chunk(self, samples: slice) -> "Record":
        return self._with(*(tensor[samples] for tensor in self.tensors))

    def _with(self, *tensors: Tensor) -> "Record":
        other = copy.copy(self)
        other.tensors = tensors
        return other

    def masked(self, mask: Tensor) -> "Record":
        """Every gᵢ times `mask`, element by element."""
        return KeptRecord(self.kept().tensors[0] * mask)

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

    def grouped(self, layout: Layout) -> Record:
        grads = self.tensors[0]
        return self._with(layout.by_sample(grads).sum(1, dtype=wide(grads.dtype)))

    def kept(self) -> "KeptRecord":
        return self

    def squared_norms(self) -> Tensor:
        return self.tensors[1] if len(self.tensors) > 1 else ops.kept_norms(self.tensors)[0]

    def clipped_sum(self, factors: Tensor) -> Tensor:
        return ops.kept_clipped_sums(self.tensors[:1], factors)[0]

    def accumulate(self, out: Tensor, factors: Tensor) -> None:
        ops.kept_clip_accumulate_([out], self.tensors[:1], factors)


class SlowRecord(KeptRecord):
    """Gradients that were computed in full for want of a faster rule."""

    route = SLOW


class BiasRecord(Record):
    """A linear layer's output gradients `[B,T,p]`, as the record of its bias; the layer's d.

    On tensor cores their sum over T waits for the weight's ghost norm, which reads them anyway.
    """

    route = KEEP
    _kept: KeptRecord | None = None

    @property
    def bytes_per_sample(self) -> int:
        (g,) = self.tensors
        return g.shape[2] * wide(g.dtype).itemsize

    def routed(self, wanted: str | None) -> Record:
        _, rows, p = self.tensors[0].shape
        weight_route = wanted or choose_on_tensor_cores(rows, self.settings[0], p)
        return self if weight_route == GHOST else self.kept()

    def grouped(self, layout: Layout) -> Record:
        if isinstance(layout, Regular) and layout.outer == 1:
            return super().grouped(layout)
        # Regrouping these rows would copy them.
        (g,) = self.tensors
        return (KeptRecord(g[:, 0]) if g.shape[1] == 1 else self.kept()).grouped(layout)

    def _with(self, *tensors: Tensor) -> Record:
        return BiasRecord(*tensors, settings=self.settings)

    def kept(self) -> KeptRecord:
        if self._kept is None:
            (g,) = self.tensors
            self._kept = KeptRecord(g.sum(1, dtype=wide(g.dtype)))
        return self._kept

    def squared_norms(self) -> Tensor:
        return self.kept().squared_norms()

    def clipped_sum(self, factors: Tensor) -> Tensor:
        return self.kept().clipped_sum(factors)

    def accumulate(self, out: Tensor, factors: Tensor) -> None:
        self.kept().accumulate(out, factors)


class OutputRecord(Record):
    """Of a linear layer, which may be an output layer that is tied to an embedding."""

    @property
    @abstractmethod
    def sizes(self) -> tuple[int, int, int]:
        """T, d and p."""

    @abstractmethod
    def in_memory(self) -> "LinearRecord": ...

    @abstractmethod
    def magnitudes(self) -> Tensor:
        """Σₜ‖Aₜ‖‖Gₜ‖ `[B]`, which rounding errors scale with."""

    @abstractmethod
    def cross_terms(self, ids: Tensor, grads: Tensor) -> Tensor:
        """Twice the inner product `[B]` with the gradients of an embedding."""


def row_squares(rows: Tensor) -> Tensor:
    return ops.kept_norms([rows.flatten(0, 1)]).view(rows.shape[:2])


class LinearRecord(OutputRecord):
    """Activations `[B,T,d]` and output gradients `[B,T,p]`."""

    def routed(self, wanted: str | None, can_keep: bool = True) -> Record:
        a, g = self.tensors
        (_, rows, d), p = a.shape, g.shape[2]
        if wanted == KEEP and not can_keep:
            wanted = None
        if tensor_cores.serve(a):
            self.route = wanted or choose_on_tensor_cores(rows, d, p, can_keep=can_keep)
            if self.route == KEEP:
                return KeptRecord(tensor_cores.linear_kept_grads(a, g))
            # Once, for the norm and the sum.
            self.tensors = alignment.aligned(a), alignment.aligned(g)
            self.shares_launches = self.route == GHOST and 0 not in (rows, d, p)
            return self
        if wanted is None:
            kept_bytes = d * p * wide(a.dtype).itemsize
            costs = Costs(rows * rows * (d + p), rows * d * p, self.bytes_per_sample, kept_bytes)
            wanted = choose_route(costs, can_stream=True, can_keep=can_keep)
        self.route = wanted
        return self.kept() if wanted == KEEP else self

    @property
    def sizes(self) -> tuple[int, int, int]:
        a, g = self.tensors
        return a.shape[1], a.shape[2], g.shape[2]

    def in_memory(self) -> "LinearRecord":
        return self

    def magnitudes(self) -> Tensor:
        a, g = self.tensors
        return numerics.magnitude(row_squares(a), row_squares(g), *self.sizes[1:])

    def cross_terms(self, ids: Tensor, grads: Tensor) -> Tensor:
        a, g = self.tensors
        return ops.tied_cross_terms(ids, grads, a, g)

    def transposed(self) -> "LinearRecord":
        return LinearRecord(*reversed(self.tensors))

    def masked(self, mask: Tensor) -> Record:
        return MaskedRecord(self, mask)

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


class MaskedRecord(Record):
    """A linear layer's gradients times `mask [p,d]`, which no Gram can express."""

    route = STREAM

    def __init__(self, linear: LinearRecord, mask: Tensor) -> None:
        super().__init__(*linear.tensors)
        self._mask = mask

    def kept(self) -> KeptRecord:
        return KeptRecord(ops.linear_sample_grads(*self.tensors)[0].mul_(self._mask))

    def squared_norms(self) -> Tensor:
        a, g = self.tensors
        return ops.linear_stream_norms(a, g, self._mask)

    def clipped_sum(self, factors: Tensor) -> Tensor:
        a, g = self.tensors
        # A mask that is not finite has made every factor zero, and 0·NaN would be NaN.
        return ops.linear_clipped_sum(a, g, factors).mul_(self._mask.nan_to_num(0, 0, 0))

    def accumulate(self, out: Tensor, factors: Tensor) -> None:
        out.add_(self.clipped_sum(factors))


class PatchRecord(Record):
    """A convolution as a linear layer: patches `[B,T,d]`, and `[B,T,p]`; the weight's shape."""

    shares_launches = True

    def kept(self) -> KeptRecord:
        grads, squares = ops.linear_sample_grads(*self.tensors)
        return KeptRecord(grads.view(len(grads), *self.settings), squares)

    def squared_norms(self) -> Tensor:
        return ops.linear_ghost_norms(*self.tensors)

    def clipped_sum(self, factors: Tensor) -> Tensor:
        a, g = self.tensors
        return ops.linear_clipped_sum(a, g, factors).view(self.settings)

    def accumulate(self, out: Tensor, factors: Tensor) -> None:
        out.add_(self.clipped_sum(factors))


class ConvRecord(Record):
    """Input and output gradients; kernel size, stride, padding, dilation and groups, end to end."""

    @property
    def _geometry(self) -> tuple[Any, ...]:
        axes = self.tensors[0].dim() - 2
        per_axis = (tuple(self.settings[i * axes : (i + 1) * axes]) for i in range(4))
        return (*per_axis, self.settings[-1])

    @property
    def _weight_shape(self) -> tuple[int, ...]:
        x, g = self.tensors
        return ConvGeometry(*self._geometry).weight_shape(x.shape[1], g.shape[1])

    def _on_tensor_cores(self, wanted: str | None) -> Record:
        (x, g), geometry, shape = self.tensors, ConvGeometry(*self._geometry), self._weight_shape
        if wanted not in (GHOST, KEEP):
            sizes = math.prod(g.shape[2:]), math.prod(shape[1:]), shape[0]
            wanted = choose_on_tensor_cores(*sizes, unfolded=geometry.taps > 1)
        if wanted == KEEP:
            return KeptRecord(tensor_cores.conv_kept_grads(x, g, geometry).view(len(x), *shape))
        return PatchRecord(*tensor_cores.conv_rows(x, g, geometry), settings=shape)

    def routed(self, wanted: str | None) -> Record:
        x, g = self.tensors
        if tensor_cores.serve(x) and self.settings[-1] == 1 and x.numel():
            return self._on_tensor_cores(wanted)
        if wanted not in (GHOST, KEEP):
            geometry = ConvGeometry(*self._geometry)
            rows = math.prod(g.shape[2:])
            size = math.prod(geometry.weight_shape(x.shape[1], g.shape[1]))
            gram_work = min(geometry.patch_gram_costs(x.shape)) + rows * rows * g.shape[1]
            kept_bytes = size * wide(x.dtype).itemsize
            costs = Costs(gram_work, rows * size, self.bytes_per_sample, kept_bytes)
            wanted = choose_route(costs, can_stream=False)
        return self.kept() if wanted == KEEP else self

    def grouped(self, layout: Layout) -> Record:
        kernel_size, stride, padding, dilation, groups = self._geometry
        if len(kernel_size) == 3:
            return self.kept().grouped(layout)
        settings = (1, *kernel_size, 1, *stride, 0, *padding, 1, *dilation, groups)
        stacks = (layout.by_sample(tensor).transpose(1, 2) for tensor in self.tensors)
        return StackedConvRecord(*stacks, settings=settings)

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


class StackedConvRecord(ConvRecord):
    """Several images for each sample, along one more spatial axis on which the kernel is 1."""

    @property
    def _weight_shape(self) -> tuple[int, ...]:
        outputs, inputs, _, *kernel_size = super()._weight_shape
        return outputs, inputs, *kernel_size

    def kept(self) -> KeptRecord:
        grads, squares = super().kept().tensors
        return KeptRecord(grads.squeeze(3), squares)

    def clipped_sum(self, factors: Tensor) -> Tensor:
        return super().clipped_sum(factors).squeeze(2)

    def accumulate(self, out: Tensor, factors: Tensor) -> None:
        super().accumulate(out.unsqueeze(2), factors)


class EmbeddingRecord(Record):
    """Ids `[B,T]` and output gradients `[B,T,d]`; the vocabulary and the padding index or -1."""

    def without_padding(self) -> tuple[Tensor, Tensor]:
        ids, g = self.tensors
        if self.settings[1] < 0:
            return ids, g
        return ids, torch.where((ids != self.settings[1])[..., None], g, 0)

    def kept(self) -> KeptRecord:
        ids, g = self.without_padding()
        samples, vocabulary, g = len(ids), self.settings[0], g.to(wide(g.dtype))
        rows = ids + vocabulary * torch.arange(samples, device=ids.device)[:, None]
        grads = g.new_zeros(samples * vocabulary, g.shape[2])
        grads.index_add_(0, rows.flatten(), g.flatten(0, 1))
        return SlowRecord(grads.unflatten(0, (samples, vocabulary)))

    def masked(self, mask: Tensor) -> Record:
        return SlowRecord(self.kept().tensors[0].mul_(mask))

    def squared_norms(self) -> Tensor:
        ids, g = self.tensors
        return ops.embedding_norms(ids, g, self.settings[1])

    def clipped_sum(self, factors: Tensor) -> Tensor:
        ids, g = self.tensors
        return ops.embedding_clipped_sum(ids, g, factors, *self.settings)

    def accumulate(self, out: Tensor, factors: Tensor) -> None:
        ids, g = self.tensors
        ops.embedding_clip_accumulate_(out, ids, g, factors, self.settings[1])
