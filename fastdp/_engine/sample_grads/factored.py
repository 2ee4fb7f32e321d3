"""Sample grads in factored form: the input and the output gradients from which gᵢ follows."""

import math
from abc import abstractmethod
from typing import Any

import torch
from torch import Tensor

from fastdp import ops
from fastdp._engine.rows.layouts import Regular
from fastdp._engine.sample_grads.base import KeptGrad, SampleGrad, SlowGrad
from fastdp._engine.sample_grads.cancelling import FactoredGrad
from fastdp._engine.sample_grads.routes import (
    GHOST,
    KEEP,
    STREAM,
    Costs,
    choose_for_linear,
    choose_on_tensor_cores,
    choose_route,
)
from fastdp.kernels import alignment
from fastdp.kernels.geometry import ConvGeometry
from fastdp.kernels.kernel import SMALL_WORK
from fastdp.kernels.numerics import wide
from fastdp.ops import conv, embedding, formed, linear, tensor_cores


class BiasGrad(SampleGrad):
    """The sample grad of a linear layer's bias. Tensors: G `[B,T,p]`. Settings: the layer's d.

    On tensor cores the sum over T waits for the weight's ghost norm, which reads G anyway.
    """

    route = KEEP
    _kept: KeptGrad | None = None

    @property
    def bytes_per_sample(self) -> int:
        (g,) = self.tensors
        return g.shape[2] * wide(g.dtype).itemsize

    def routed(self, wanted: str | None) -> SampleGrad:
        if not tensor_cores.serve(self.tensors[0]):
            return self.kept()
        _, rows, p = self.tensors[0].shape
        weight_route = wanted or choose_on_tensor_cores(rows, self.settings[0], p)
        return self if weight_route == GHOST else self.kept()

    def grouped(self, layout: Regular) -> SampleGrad:
        if layout.outer == 1:
            return super().grouped(layout)
        # Regrouping these rows would copy them.
        (g,) = self.tensors
        return (KeptGrad(g[:, 0]) if g.shape[1] == 1 else self.kept()).grouped(layout)

    def with_tensors(self, *tensors: Tensor) -> SampleGrad:
        return BiasGrad(*tensors, settings=self.settings)

    def kept(self) -> KeptGrad:
        if self._kept is None:
            (g,) = self.tensors
            is_sum = g.shape[1] != 1 or g.itemsize == 2
            self._kept = KeptGrad(g.sum(1, dtype=wide(g.dtype)) if is_sum else g.squeeze(1))
        return self._kept

    def measured(self) -> tuple[Tensor, SampleGrad]:
        return self.kept().measured()

    def clipped_sum(self, factors: Tensor) -> Tensor:
        return self.kept().clipped_sum(factors)

    def accumulate(self, out: Tensor, factors: Tensor) -> None:
        self.kept().accumulate(out, factors)


class OutputLayerGrad(SampleGrad):
    """The sample grad of a linear layer whose weight an embedding may share."""

    @abstractmethod
    def in_memory(self) -> "LinearGrad":
        """The same, with activations and output gradients held as tensors."""

    @abstractmethod
    def cross_terms(self, ids: Tensor, grads: Tensor) -> Tensor:
        """Twice the inner product `[B]` with the gradients of an embedding."""


def row_squares(rows: Tensor) -> Tensor:
    """The squared norm `[B,T]` of each row of `[B,T,n]`."""
    return ops.kept_norms([rows.flatten(0, 1)]).view(rows.shape[:2])


def _formed_rows(layer: SampleGrad, factors: Tensor, out: Tensor | None) -> Tensor:
    """A layer whose sum may go with others' must be formed by their kernel for its norm too."""
    a, g = layer.tensors
    if not layer.shares_launches:
        return formed.linear_formed(a, g, None, factors, out)
    squares = formed.grouped_formed([a], [g], factors, None if out is None else [out])
    return squares[0] if out is None else out


class LinearGrad(OutputLayerGrad, FactoredGrad):
    """gᵢ = GᵢᵀAᵢ. Tensors: activations A `[B,T,d]` and output gradients G `[B,T,p]`."""

    @property
    def bytes_per_sample(self) -> int:
        a, g = self.tensors
        return (a.nbytes + g.nbytes) // (a.shape[0] or 1)

    def routed(self, wanted: str | None, can_keep: bool = True) -> SampleGrad:
        a, g = self.tensors
        (samples, rows, d), p = a.shape, g.shape[2]
        if wanted == KEEP and not can_keep:
            wanted = None
        if tensor_cores.serve(a):
            self.route = wanted or choose_on_tensor_cores(rows, d, p, can_keep=can_keep)
            if self.route == KEEP:
                return KeptGrad(tensor_cores.linear_kept_grads(a, g))
            # Once, for the norm and the sum.
            self.tensors = alignment.aligned(a), alignment.aligned(g)
            self.shares_launches = self.route == GHOST and 0 not in (rows, d, p)
            return self
        self.route = wanted or choose_for_linear(rows, d, p, a.itemsize, can_keep)
        is_small = 0 < samples * rows * d * p <= SMALL_WORK
        if self.route == KEEP:
            return KeptGrad(linear.sample_grads_alone(a, g)) if is_small else self.kept()
        self.shares_launches = is_small and self.route == GHOST
        return self

    def in_memory(self) -> "LinearGrad":
        return self

    def cross_terms(self, ids: Tensor, grads: Tensor) -> Tensor:
        a, g = self.tensors
        return ops.tied_cross_terms(ids, grads, a, g)

    def transposed(self) -> "LinearGrad":
        return LinearGrad(*reversed(self.tensors))

    def masked(self, mask: Tensor) -> SampleGrad:
        return MaskedGrad(self, mask)

    def kept(self) -> KeptGrad:
        return KeptGrad(*ops.linear_sample_grads(*self.tensors))

    @property
    def can_cancel(self) -> bool:
        return self.tensors[0].shape[1] > 1

    def marked_norms(self) -> Tensor:
        a, g = self.tensors
        if self.route == STREAM:
            return linear.marked_stream_norms(a, g, None)
        return linear.marked_ghost_norms(a, g)

    def formed(self, factors: Tensor, out: Tensor | None = None) -> Tensor:
        return _formed_rows(self, factors, out)

    def clipped_sum(self, factors: Tensor) -> Tensor:
        a, g = self.tensors
        return ops.linear_clipped_sum(a, g, factors)

    def accumulate(self, out: Tensor, factors: Tensor) -> None:
        a, g = self.tensors
        ops.linear_clip_accumulate_(out, a, g, factors)


class MaskedGrad(FactoredGrad):
    """A linear layer's gradients times `mask [p,d]`, which no Gram can express."""

    route = STREAM

    def __init__(self, unmasked: LinearGrad, mask: Tensor) -> None:
        super().__init__(*unmasked.tensors)
        self._mask = mask

    def kept(self) -> KeptGrad:
        return KeptGrad(ops.linear_sample_grads(*self.tensors)[0].mul_(self._mask))

    def marked_norms(self) -> Tensor:
        a, g = self.tensors
        return linear.marked_stream_norms(a, g, self._mask)

    def formed(self, factors: Tensor, out: Tensor | None = None) -> Tensor:
        a, g = self.tensors
        return formed.linear_formed(a, g, self._mask, factors, out)

    def clipped_sum(self, factors: Tensor) -> Tensor:
        a, g = self.tensors
        # A mask that is not finite has made every factor zero, and 0·NaN would be NaN.
        return ops.linear_clipped_sum(a, g, factors).mul_(self._mask.nan_to_num(0, 0, 0))

    def accumulate(self, out: Tensor, factors: Tensor) -> None:
        out.add_(self.clipped_sum(factors))


class PatchGrad(FactoredGrad):
    """A convolution as a linear layer on patches.

    Tensors: patches `[B,T,d]` and output gradients `[B,T,p]`. Settings: the weight's shape.
    """

    shares_launches = True

    @property
    def can_cancel(self) -> bool:
        return self.tensors[0].shape[1] > 1

    def kept(self) -> KeptGrad:
        grads, squares = ops.linear_sample_grads(*self.tensors)
        return KeptGrad(grads.view(len(grads), *self.settings), squares)

    def marked_norms(self) -> Tensor:
        return linear.marked_ghost_norms(*self.tensors)

    def formed(self, factors: Tensor, out: Tensor | None = None) -> Tensor:
        a, g = self.tensors
        if out is None:
            return _formed_rows(self, factors, None)
        # A channels-last weight's sum cannot be viewed as a matrix.
        total = _formed_rows(self, factors, out.new_zeros(g.shape[2], a.shape[2]))
        return out.add_(total.view(self.settings))

    def clipped_sum(self, factors: Tensor) -> Tensor:
        a, g = self.tensors
        return ops.linear_clipped_sum(a, g, factors).view(self.settings)

    def accumulate(self, out: Tensor, factors: Tensor) -> None:
        out.add_(self.clipped_sum(factors))


class ConvGrad(FactoredGrad):
    """A convolution's sample grad.

    Tensors: the input and the output gradients. Settings: kernel size, stride, padding and
    dilation, each with one number for each spatial axis, and then the groups.
    """

    @property
    def geometry(self) -> tuple[Any, ...]:
        """Kernel size, stride, padding, dilation and groups."""
        axes = self.tensors[0].dim() - 2
        per_axis = (tuple(self.settings[i * axes : (i + 1) * axes]) for i in range(4))
        return (*per_axis, self.settings[-1])

    @property
    def _weight_shape(self) -> tuple[int, ...]:
        x, g = self.tensors
        return ConvGeometry(*self.geometry).weight_shape(x.shape[1], g.shape[1])

    def _on_tensor_cores(self, wanted: str | None) -> SampleGrad:
        (x, g), geometry, shape = self.tensors, ConvGeometry(*self.geometry), self._weight_shape
        if wanted not in (GHOST, KEEP):
            sizes = math.prod(g.shape[2:]), math.prod(shape[1:]), shape[0]
            wanted = choose_on_tensor_cores(*sizes, unfolded=geometry.taps > 1)
        if wanted == KEEP:
            return KeptGrad(tensor_cores.conv_kept_grads(x, g, geometry).view(len(x), *shape))
        return PatchGrad(*tensor_cores.conv_rows(x, g, geometry), settings=shape)

    def routed(self, wanted: str | None) -> SampleGrad:
        x, g = self.tensors
        if tensor_cores.serve(x) and self.settings[-1] == 1 and x.numel():
            return self._on_tensor_cores(wanted)
        if wanted not in (GHOST, KEEP):
            geometry = ConvGeometry(*self.geometry)
            rows = math.prod(g.shape[2:])
            size = math.prod(geometry.weight_shape(x.shape[1], g.shape[1]))
            gram_work = min(geometry.patch_gram_costs(x.shape)) + rows * rows * g.shape[1]
            kept_bytes = size * wide(x.dtype).itemsize
            costs = Costs(gram_work, rows * size, self.bytes_per_sample, kept_bytes)
            wanted = choose_route(costs, can_stream=False)
        return self.kept() if wanted == KEEP else self

    def grouped(self, layout: Regular) -> SampleGrad:
        kernel_size, stride, padding, dilation, groups = self.geometry
        if len(kernel_size) == 3:
            return self.kept().grouped(layout)
        settings = (1, *kernel_size, 1, *stride, 0, *padding, 1, *dilation, groups)
        stacks = (layout.by_sample(tensor).transpose(1, 2) for tensor in self.tensors)
        return StackedConvGrad(*stacks, settings=settings)

    def kept(self) -> KeptGrad:
        x, g = self.tensors
        return KeptGrad(*ops.conv_sample_grads(x, g, *self.geometry))

    def marked_norms(self) -> Tensor:
        x, g = self.tensors
        return conv.marked_ghost_norms(x, g, *self.geometry)

    def formed(self, factors: Tensor, out: Tensor | None = None) -> Tensor:
        x, g = self.tensors
        return formed.conv_formed(x, g, ConvGeometry(*self.geometry), factors, out)

    def clipped_sum(self, factors: Tensor) -> Tensor:
        x, g = self.tensors
        return ops.conv_clipped_sum(x, g, factors, *self.geometry)

    def accumulate(self, out: Tensor, factors: Tensor) -> None:
        x, g = self.tensors
        ops.conv_clip_accumulate_(out, x, g, factors, *self.geometry)


class StackedConvGrad(ConvGrad):
    """Several images for each sample, along one more spatial axis on which the kernel is 1."""

    @property
    def _weight_shape(self) -> tuple[int, ...]:
        outputs, inputs, _, *kernel_size = super()._weight_shape
        return outputs, inputs, *kernel_size

    def kept(self) -> KeptGrad:
        grads, squares = super().kept().tensors
        return KeptGrad(grads.squeeze(3), squares)

    def formed(self, factors: Tensor, out: Tensor | None = None) -> Tensor:
        return super().formed(factors, None if out is None else out.unsqueeze(2))

    def clipped_sum(self, factors: Tensor) -> Tensor:
        return super().clipped_sum(factors).squeeze(2)

    def accumulate(self, out: Tensor, factors: Tensor) -> None:
        super().accumulate(out.unsqueeze(2), factors)


class EmbeddingGrad(SampleGrad):
    """A lookup's sample grad.

    Tensors: ids `[B,T]` and output gradients `[B,T,d]`. Settings: the size of the vocabulary, and
    the padding index or -1.
    """

    def without_padding(self) -> tuple[Tensor, Tensor]:
        ids, g = self.tensors
        if self.settings[1] < 0:
            return ids, g
        return ids, torch.where((ids != self.settings[1])[..., None], g, 0)

    def kept(self) -> KeptGrad:
        ids, g = self.without_padding()
        samples, vocabulary, g = len(ids), self.settings[0], g.to(wide(g.dtype))
        rows = ids + vocabulary * torch.arange(samples, device=ids.device)[:, None]
        grads = g.new_zeros(samples * vocabulary, g.shape[2])
        grads.index_add_(0, rows.flatten(), g.flatten(0, 1))
        return SlowGrad(grads.unflatten(0, (samples, vocabulary)))

    def masked(self, mask: Tensor) -> SampleGrad:
        return SlowGrad(self.kept().tensors[0].mul_(mask))

    def measured(self) -> tuple[Tensor, SampleGrad]:
        # Once equal tokens' rows are added up, norm and sum are of the same values.
        ids, g = self.tensors
        rows = embedding.embedding_rows(ids, g, self.settings[1])
        return ops.kept_norms([rows])[0], self.with_tensors(ids, rows)

    def clipped_sum(self, factors: Tensor) -> Tensor:
        ids, g = self.tensors
        return ops.embedding_clipped_sum(ids, g, factors, *self.settings)

    def accumulate(self, out: Tensor, factors: Tensor) -> None:
        ids, g = self.tensors
        ops.embedding_clip_accumulate_(out, ids, g, factors, self.settings[1])
