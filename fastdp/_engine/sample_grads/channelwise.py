"""Weights that are normalised by output channel, as in weight standardisation and weight norm.

For each channel, with V its row of the parameter, such a chain pulls a gradient g back to

    s·(g − QQᵀg) + Q·M·Qᵀg

where s is a number, M is 2×2, and Q is an orthonormal basis of the ones and V. So its norm follows
from a ghost norm and the two inner products Qᵀg, and the clipped sum is pulled back once. Norm and
sum both use the fitted s and M, so the bound does not depend on how well they fit.
"""

import copy
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fastdp._engine.sample_grads.base import KeptGrad, SampleGrad
from fastdp._engine.sample_grads.factored import ConvGrad, LinearGrad, PatchGrad, row_squares
from fastdp._engine.sample_grads.ragged import BucketedGrad, RaggedGrad
from fastdp._engine.sample_grads.routes import KEEP
from fastdp.kernels import numerics
from fastdp.kernels.reference.precision import in_full_precision

# A chain may be this far from the fitted form, plus √K, in units of its dtype's epsilon. Rounding
# alone was measured at 11 for K = 2,304.
_TOLERANCE = 16
# The projection's terms are short sums, which bear this much more cancellation than Grams do.
_SLACK = 16
# Not one that users choose, or the test gradient would be a row of their weight.
_SEED = 0x5EED0F17


class Projection(NamedTuple):
    """The fitted form, for C channels of K weights each."""

    basis: Tensor  # Qᵀ, `[C,2,K]`.
    scale: Tensor  # s, `[C,1]`.
    mixing: Tensor  # M, `[C,2,2]`.
    shape: Sequence[int]  # The parameter's.

    def coordinates(self, grads: Tensor) -> Tensor:
        """Qᵀg `[C,B,2]`, for `grads [B,C,K]`."""
        return grads.transpose(0, 1) @ self.basis.mT

    def pulled(self, grads: Tensor, coordinates: Tensor) -> Tensor:
        """The parameter's gradients `[B, *shape]`, for `grads [B,C,K]`."""
        change = coordinates @ self.mixing.mT - coordinates * self.scale[..., None]
        pulled = grads * self.scale
        for k in range(2):
            pulled.addcmul_(change[..., k].T[..., None], self.basis[:, k])
        return pulled.view(len(grads), *self.shape)


class Fit(NamedTuple):
    """A chain's form. It may also use *gains*: parameters with one value for each channel."""

    projection: Projection
    # For each end of the chain, a gain's gradient per coordinate `[C,2]`, or None for V.
    gains: list[Tensor | None]
    shapes: list[Sequence[int]]


def _basis(rows: Tensor) -> Tensor:
    basis = rows.new_empty(len(rows), 2, rows.shape[1])
    basis[:, 0] = rows.shape[1] ** -0.5
    centred = torch.sub(rows, rows.mean(1, keepdim=True), out=basis[:, 1])
    # Again, since the first mean's rounding may be large beside what is left.
    centred -= centred.mean(1, keepdim=True)
    centred /= centred.norm(dim=1, keepdim=True).clamp(min=torch.finfo(rows.dtype).tiny)
    return basis


def _is_close(found: Tensor, expected: Tensor, allowed: Tensor) -> Tensor:
    return (torch.linalg.vector_norm(found - expected, dim=1, keepdim=True) <= allowed).all()


@in_full_precision
def fit(
    weight: Tensor, ends: Sequence[Tensor], pull: Callable[[Tensor], Sequence[Tensor | None]]
) -> Fit | None:
    """Fits the form to a chain, and tests it on a random gradient. Returns None if that fails.

    `weight` is the one of its `ends` that is V, and `pull` takes a gradient `[C,K]` back to them.
    """
    rows = weight.detach().flatten(1)
    (channels, width), basis = rows.shape, _basis(rows)
    generator = torch.Generator(rows.device).manual_seed(_SEED)
    draws = torch.randn(
        3 * channels + width, generator=generator, dtype=rows.dtype, device=rows.device
    )
    across, down, inside = draws.split([width, channels, 2 * channels])
    # A linear map that is zero on a random product of two vectors is zero.
    test = torch.outer(down + down.sign(), across)
    test = test[:, None].baddbmm_(inside.view(-1, 1, 2), basis, alpha=math.sqrt(width))[:, 0]
    answers = [pull(grads) for grads in (basis[:, 0], basis[:, 1], test)]
    if any(grads is None for answer in answers for grads in answer):
        return None
    by_end = [
        [grads.reshape(channels, -1) for grads in each] for each in zip(*answers, strict=True)
    ]
    first, second, tested = next(
        one for end, one in zip(ends, by_end, strict=True) if end is weight
    )
    mixing = torch.cat([basis @ first[..., None], basis @ second[..., None]], 2)
    own, rounding = basis @ test[..., None], (_TOLERANCE + width**0.5) * torch.finfo(rows.dtype).eps
    allowed = rounding * test.norm(dim=1, keepdim=True)
    outside = test[:, None].baddbmm(own.mT, basis, alpha=-1)[:, 0]
    scale = (torch.linalg.vecdot(tested, outside) / torch.linalg.vecdot(outside, outside))[:, None]
    expected = (outside * scale)[:, None].baddbmm_((mixing @ own).mT, basis)[:, 0]
    holds = _is_close(tested, expected, allowed * (scale.abs() + mixing.norm(dim=(1, 2))[:, None]))
    # Only the part of the test outside the basis shows s.
    holds &= (outside.norm(dim=1) > test.norm(dim=1) / 32).all()
    gains: list[Tensor | None] = []
    for end, (first, second, tested) in zip(ends, by_end, strict=True):
        gains.append(slopes := None if end is weight else torch.cat([first, second], 1))
        if slopes is not None:
            expected = (slopes * own[..., 0]).sum(1, keepdim=True)
            holds &= _is_close(tested, expected, allowed * slopes.norm(dim=1, keepdim=True))
    projection = Projection(basis, scale, mixing, weight.shape)
    return Fit(projection, gains, [end.shape for end in ends]) if holds else None


def _linear_terms(a: Tensor, g: Tensor, vectors: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """⟨gᵢ, 1⟩ and ⟨gᵢ, vectors⟩ for each channel, `[B,C]`, and the rows' ‖Aₜ‖² `[B,1,T]`."""
    with_ones = (a.sum(2)[:, None] @ g)[:, 0]
    return with_ones, (a @ vectors.T).mul_(g).sum(1), row_squares(a)[:, None]


def _conv_terms(conv: ConvGrad, vectors: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The same for a convolution, with its patches' squared norms `[B,groups,T]`."""
    (x, g), (kernel_size, *settings, groups) = conv.tensors, conv.geometry
    convolve: Callable[..., Tensor] = (F.conv1d, F.conv2d, F.conv3d)[len(kernel_size) - 1]
    by_group = x.unflatten(1, (groups, -1))
    both = torch.cat([by_group.sum(2), by_group.square().sum(2)])
    sums = convolve(both, x.new_ones(groups, 1, *kernel_size), None, *settings, groups)
    sums, squares = sums.flatten(2).chunk(2)
    outputs = convolve(x, vectors.view(len(vectors), -1, *kernel_size), None, *settings, groups)
    with_ones = (g.flatten(2).unflatten(1, (groups, -1)) @ sums[..., None]).flatten(1)
    return with_ones, outputs.mul_(g).flatten(2).sum(2), squares.clamp(min=0)


@in_full_precision
def _measure(scale: Tensor, projection: Projection, inner: Any) -> tuple[Tensor, Tensor]:
    """Qᵀgᵢ `[C,B,2]`, and the marked squared norms `[B]` of what gᵢ is pulled back to."""
    # Scaled in 16 bits, G would be rounded.
    x, g = (tensor.to(scale.dtype) for tensor in inner.tensors)
    (basis, _, mixing, _), inner = projection, inner.with_tensors(x, g)
    if isinstance(inner, ConvGrad):
        with_ones, with_own, a_squares = _conv_terms(inner, basis[:, 1].contiguous())
        scaled, by_channel = g * scale.view(-1, *[1] * (g.dim() - 2)), g.flatten(2)
    else:
        with_ones, with_own, a_squares = _linear_terms(x, g, basis[:, 1])
        scaled, by_channel = g * scale.T, g.mT
    (channels, _, width), groups = basis.shape, a_squares.shape[1]
    found = torch.stack([with_ones.T * width**-0.5, with_own.T], 2)
    inside = (found @ mixing.mT).square() - (found * scale[..., None]).square()
    before = inner.with_tensors(x, scaled).marked_norms()
    # What the projection removes cancels too, so the result is held against the gradient before it.
    largest = torch.maximum(scale[:, 0].square(), mixing.square().sum((1, 2)))
    g_squares = largest.view(groups, 1, -1) @ by_channel.square().unflatten(1, (groups, -1))
    diagonal = numerics.diagonal(a_squares, g_squares[:, :, 0], width, channels).sum(1)
    squares = before.clamp(min=0) + inside.sum((0, 2))
    marked = numerics.marked(squares, torch.maximum(before, diagonal) / _SLACK)
    return found, torch.where(before < 0, before, marked)


class ProjectedGrad(SampleGrad):
    """The sample grad of V, from that of the weight, which stays factored.

    Attributes:
        coordinates: Qᵀgᵢ, `[C,B,2]`.
    """

    def __init__(self, inner: LinearGrad | ConvGrad, projection: Projection) -> None:
        super().__init__(*inner.tensors)
        self._inner: SampleGrad = inner
        self._projection, self.route = projection, inner.route
        self.coordinates, self._squares = _measure(projection.scale, projection, inner)

    def routed(self, wanted: str | None) -> SampleGrad:
        return self.kept() if wanted == KEEP else self

    def chunk(self, samples: slice) -> SampleGrad:
        return self.kept().chunk(samples)

    def kept(self) -> KeptGrad:
        return _pulled_in_full(self._inner.kept().tensors[0], self._projection)[0]

    def measured(self) -> tuple[Tensor, SampleGrad]:
        # The fit has waited for the device already.
        is_marked = self._squares < 0
        if not is_marked.any():
            return self._squares, self
        marked, others = is_marked.nonzero()[:, 0], (~is_marked).nonzero()[:, 0]
        kept, rest = copy.copy(self).keep_only(marked).kept(), copy.copy(self).keep_only(others)
        squares = self._squares.index_copy(0, marked, kept.measured()[0])
        return squares, BucketedGrad([(marked, kept), (others, rest)], len(squares))

    def keep_only(self, samples: Tensor) -> "ProjectedGrad":
        """Leaves all other samples out of its sums and kept gradients, and returns itself."""
        self._inner = self._inner.with_tensors(*(x[samples] for x in self._inner.tensors))
        return self

    def clipped_sum(self, factors: Tensor) -> Tensor:
        total = self._inner.clipped_sum(factors)
        return _pulled_in_full(total[None], self._projection)[0].tensors[0][0]

    def accumulate(self, out: Tensor, factors: Tensor) -> None:
        out.add_(self.clipped_sum(factors))


@in_full_precision
def _pulled_in_full(grads: Tensor, projection: Projection) -> tuple[KeptGrad, Tensor]:
    grads = grads.flatten(2).to(projection.scale.dtype)
    coordinates = projection.coordinates(grads)
    return KeptGrad(projection.pulled(grads, coordinates)), coordinates


def is_factored(sample_grad: SampleGrad) -> bool:
    """Whether `pulled` takes it."""
    uses = sample_grad.uses if isinstance(sample_grad, RaggedGrad) else [(sample_grad, None)]
    return all(isinstance(by_row, LinearGrad | ConvGrad) for by_row, _ in uses)


def pulled(sample_grad: SampleGrad, found: Fit) -> list[SampleGrad]:
    """The sample grad of each end of the chain, from the weight's, which has been routed."""
    if isinstance(sample_grad, RaggedGrad):
        sample_grad = sample_grad.bucketed(None)
    if isinstance(sample_grad, BucketedGrad):
        numbers = [own for own, _ in sample_grad.parts]
        by_end = zip(*(pulled(part, found) for _, part in sample_grad.parts), strict=True)
        return [
            BucketedGrad([*zip(numbers, parts, strict=True)], sample_grad.samples)
            for parts in by_end
        ]
    if isinstance(sample_grad, PatchGrad):
        sample_grad = LinearGrad(*sample_grad.tensors)
    own: SampleGrad
    if isinstance(sample_grad, LinearGrad | ConvGrad):
        own = projected = ProjectedGrad(sample_grad, found.projection)
        coordinates = projected.coordinates
    else:
        own, coordinates = _pulled_in_full(sample_grad.kept().tensors[0], found.projection)
    return [
        own
        if gain is None
        else KeptGrad((coordinates * gain[:, None]).sum(2).T.reshape(-1, *shape))
        for gain, shape in zip(found.gains, found.shapes, strict=True)
    ]
