"""What each kind of site computes: its output, its input gradient and its sample grads."""

import math
from typing import Any, NamedTuple, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from fastdp import ops
from fastdp._engine.sample_grads.base import KeptGrad, SampleGrad
from fastdp._engine.sample_grads.experts import ExpertRows
from fastdp._engine.sample_grads.factored import BiasGrad, ConvGrad, EmbeddingGrad, LinearGrad
from fastdp.kernels import alignment
from fastdp.kernels.geometry import ConvGeometry
from fastdp.kernels.numerics import wide
from fastdp.ops import normalization, tensor_cores

# Whether the input, the weight and the bias need a gradient.
Needs = tuple[bool, ...]
# The input's gradient and the sample grads of weight and bias. What is not needed may be None.
Backward = tuple[Tensor | None, SampleGrad | None, SampleGrad | None]


class Rule(Protocol):
    """A layer's arithmetic. Input and output share their leading axes, which may hold samples."""

    @property
    def follows_autocast(self) -> bool:
        """Whether autocast lowers the operands. The site then casts them, for both directions."""

    def forward(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor: ...

    def row_axes(self, output_axes: int) -> int:
        """How many leading axes it treats index by index."""

    def backward(self, g: Tensor, x: Tensor, weight: Tensor, needs: Needs) -> Backward:
        """Returns the input gradient, and sample grads with a gradient for each index of axis 0."""


def _as_rows(tensor: Tensor, feature_axes: int = 1) -> Tensor:
    """`[B, ..., *features]` as `[B,T,d]`."""
    if feature_axes == 1 and (axes := tensor.dim()) in (2, 3):
        return tensor if axes == 3 else tensor.unsqueeze(1)
    shape = tensor.shape
    split = len(shape) - feature_axes
    return tensor.reshape(shape[0], math.prod(shape[1:split]), math.prod(shape[split:]))


def _as_pixels(tensor: Tensor) -> Tensor:
    return tensor.reshape(*tensor.shape[:2], math.prod(tensor.shape[2:]))


class LinearRule(NamedTuple):
    transposed: bool = False  # Whether the weight is `[d,p]`.
    follows_autocast: bool = True

    def forward(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return F.linear(x, weight.t() if self.transposed else weight, bias)

    def row_axes(self, output_axes: int) -> int:
        return output_axes - 1

    def backward(self, g: Tensor, x: Tensor, weight: Tensor, needs: Needs) -> Backward:
        is_compiling, padded = torch.compiler.is_compiling(), g
        on_cores = not is_compiling and g.itemsize == 2 and tensor_cores.serve(g)
        if on_cores and alignment.padded_width(p := g.shape[-1]) > p:
            # One copy of an odd width, such as a vocabulary's, serves every product with G.
            g = (padded := alignment.zero_padded(g))[..., :p]
            weight = alignment.zero_padded(weight, int(self.transposed)) if needs[0] else weight
        rows = _as_rows(g)
        bias: SampleGrad | None = None
        if needs[2] and needs[1] and not is_compiling:
            bias = BiasGrad(rows, settings=(x.shape[-1],))
        elif needs[2]:
            bias = KeptGrad(g if g.dim() == 2 else rows.sum(1, dtype=wide(g.dtype)))
        sample_grad = None
        if needs[1]:
            a = _as_rows(x)
            sample_grad = LinearGrad(rows, a) if self.transposed else LinearGrad(a, rows)
        return self.input_grad(padded, weight) if needs[0] else None, sample_grad, bias

    def input_grad(self, g: Tensor, weight: Tensor) -> Tensor:
        return F.linear(g, weight) if self.transposed else torch.matmul(g, weight)


class ExpertsRule(NamedTuple):
    """One linear layer for each run of the rows `[n,d]`, as `F.grouped_mm` with offsets is."""

    ends: Tensor
    transposed: bool  # Whether the weight is `[E,d,p]`.
    follows_autocast: bool = False

    def forward(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return F.grouped_mm(x, weight if self.transposed else weight.mT, offs=self.ends)

    def row_axes(self, output_axes: int) -> int:
        return 1

    def backward(self, g: Tensor, x: Tensor, weight: Tensor, needs: Needs) -> Backward:
        a, b = (g, x) if self.transposed else (x, g)
        rows: Any = ExpertRows(a[:, None], b[:, None], self.ends)
        if not needs[0]:
            return None, rows, None
        weight = weight.mT if self.transposed else weight
        return F.grouped_mm(g.contiguous(), weight, offs=self.ends), rows, None


class ConvRule(NamedTuple):
    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]
    groups: int
    follows_autocast: bool = True

    def forward(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        convolve = (F.conv1d, F.conv2d, F.conv3d)[len(self.stride) - 1]
        return convolve(x, weight, bias, self.stride, self.padding, self.dilation, self.groups)

    def row_axes(self, output_axes: int) -> int:
        return 1

    def backward(self, g: Tensor, x: Tensor, weight: Tensor, needs: Needs) -> Backward:
        geometry = (self.stride, self.padding, self.dilation)
        input_grad = None
        if needs[0]:
            input_grad = torch.ops.aten.convolution_backward.default(
                g, x, weight, None, *geometry, False, [0], self.groups, [True, False, False]
            )[0]
        settings = (*weight.shape[2:], *self.stride, *self.padding, *self.dilation, self.groups)
        bias = KeptGrad(_as_pixels(g).sum(2, dtype=wide(g.dtype))) if needs[2] else None
        return input_grad, ConvGrad(x, g, settings=settings), bias


class TransposedConvRule(NamedTuple):
    """A transposed convolution. Its gᵢ is a convolution's, with input and output swapped."""

    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]
    groups: int
    output_padding: tuple[int, ...]
    follows_autocast: bool = True

    def forward(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        geometry = (self.stride, self.padding, self.dilation)
        return torch.convolution(x, weight, bias, *geometry, True, self.output_padding, self.groups)

    def row_axes(self, output_axes: int) -> int:
        return 1

    def backward(self, g: Tensor, x: Tensor, weight: Tensor, needs: Needs) -> Backward:
        settings = (self.stride, self.padding, self.dilation)
        input_grad = None
        if needs[0]:
            wanted = [True, False, False]
            input_grad = torch.ops.aten.convolution_backward.default(
                g, x, weight, None, *settings, True, self.output_padding, self.groups, wanted
            )[0]
        geometry = ConvGeometry(tuple(weight.shape[2:]), *settings, self.groups)
        # An output padding beyond the stride gives that convolution positions that x lacks.
        sizes = zip(geometry.output_size(g.shape[2:]), x.shape[2:], strict=True)
        missing = [end for full, size in reversed(list(sizes)) for end in (0, full - size)]
        flat = (*weight.shape[2:], *self.stride, *self.padding, *self.dilation, self.groups)
        sample_grad = ConvGrad(g, F.pad(x, missing) if any(missing) else x, settings=flat)
        bias = KeptGrad(_as_pixels(g).sum(2, dtype=wide(g.dtype))) if needs[2] else None
        return input_grad, sample_grad, bias


class EmbeddingRule(NamedTuple):
    padding_idx: int  # Or -1.
    follows_autocast: bool = False

    def forward(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return F.embedding(x, weight)

    def row_axes(self, output_axes: int) -> int:
        return output_axes - 1

    def backward(self, g: Tensor, x: Tensor, weight: Tensor, needs: Needs) -> Backward:
        ids = x.reshape(x.shape[0], math.prod(x.shape[1:])).long()
        settings = (weight.shape[0], self.padding_idx)
        return None, EmbeddingGrad(ids, _as_rows(g), settings=settings), None


class CopiesRule(NamedTuple):
    """One copy of the weight for each index of x's first axis."""

    follows_autocast: bool = False

    def forward(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return weight.expand(x.shape[0], *weight.shape).clone()

    def row_axes(self, output_axes: int) -> int:
        return 1

    def backward(self, g: Tensor, x: Tensor, weight: Tensor, needs: Needs) -> Backward:
        return None, KeptGrad(g), None


class RowNormRule(NamedTuple):
    """LayerNorm if `centred`, else RMSNorm."""

    eps: float
    centred: bool
    feature_axes: int
    follows_autocast: bool = False

    def forward(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        if self.centred:
            return torch.layer_norm(x, weight.shape, weight, bias, self.eps)
        return F.rms_norm(x, list(weight.shape), weight, self.eps)

    def row_axes(self, output_axes: int) -> int:
        return output_axes - self.feature_axes

    def backward(self, g: Tensor, x: Tensor, weight: Tensor, needs: Needs) -> Backward:
        axes = weight.dim()
        rows = _as_rows(x, axes)
        operands = rows, _as_rows(g, axes), weight.flatten() if axes > 1 else weight
        run = ops.row_norm_backward if torch.compiler.is_compiling() else normalization.row_backward
        input_grad, *grads = run(*operands, self.eps, self.centred)
        if axes > 1:
            grads = [one.view(x.shape[0], *weight.shape) for one in grads]
        input_grad = input_grad if rows is x else input_grad.reshape(x.shape)
        return input_grad, KeptGrad(grads[0]), KeptGrad(grads[1])


class GroupNormRule(NamedTuple):
    """GroupNorm, or InstanceNorm if `groups` is None."""

    eps: float
    groups: int | None
    follows_autocast: bool = False

    def forward(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        # torch's instance norm cannot take the empty batch that Poisson sampling may draw.
        if self.groups is None and x.shape[0] > 0:
            return F.instance_norm(x, weight=weight, bias=bias, eps=self.eps)
        return F.group_norm(x, self.groups or weight.shape[0], weight, bias, self.eps)

    def row_axes(self, output_axes: int) -> int:
        return 1

    def backward(self, g: Tensor, x: Tensor, weight: Tensor, needs: Needs) -> Backward:
        input_grad, weight_grads, bias_grads = ops.group_norm_backward(
            _as_pixels(x), _as_pixels(g), weight, self.groups or weight.shape[0], self.eps
        )
        return input_grad.view(x.shape), KeptGrad(weight_grads), KeptGrad(bias_grads)
