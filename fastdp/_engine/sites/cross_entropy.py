"""The site of an output layer fused with its cross-entropy, whose logits are never all held.

Its output is each sample's summed loss. So its gradients are known in the forward, but for one
number for each sample, and only the clipped sum has to compute the logits again.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastdp._engine.graph import behind, is_site_node
from fastdp._engine.rows.layouts import Regular
from fastdp._engine.sample_grads.base import KeptGrad, SampleGrad
from fastdp._engine.sample_grads.cancelling import SplitGrad
from fastdp._engine.sample_grads.factored import LinearGrad, OutputLayerGrad
from fastdp._engine.sample_grads.ragged import by_sample
from fastdp._engine.sites import contract
from fastdp._engine.sites.rules import EmbeddingRule
from fastdp._engine.vjp import CHUNK_ELEMENTS, chunks
from fastdp._torch_compat.nodes import LEAF
from fastdp.kernels import alignment
from fastdp.kernels.numerics import wide
from fastdp.ops import tensor_cores

# The logits of one piece on an accelerator. At GPT-2's vocabulary that is 5,000 rows, which give
# the narrowest of its products a tile for each multiprocessor of an H100.
_ACCELERATOR_ELEMENTS = 1 << 28


class Piece(NamedTuple):
    """The results for a few samples."""

    samples: slice
    losses: Tensor  # Of each token.
    grads: Tensor  # At the logits.
    input_grads: Tensor | None


class Head(NamedTuple):
    """An output layer with its labels. `hidden [B,T,d]` and `weight [V,d]` have one dtype."""

    hidden: Tensor
    weight: Tensor
    bias: Tensor | None
    labels: Tensor  # [B,T], with 0 where ignored.
    valid: Tensor
    smoothing: float

    def padded(self) -> tuple[Tensor, Tensor | None]:
        """The weight and the bias, with zeros up to a vocabulary that tensor cores are fast on."""
        weight, bias = self.weight, self.bias
        if not tensor_cores.serve(weight) or alignment.padded_width(len(weight)) == len(weight):
            return weight, bias
        bias = None if bias is None else alignment.zero_padded(bias)
        return alignment.zero_padded(weight, axis=0), bias

    def pieces(self, for_input: bool = False) -> Iterator[Piece]:
        """The losses and gradients of a few samples at a time."""
        (samples, rows, _), vocabulary = self.hidden.shape, len(self.weight)
        weight, bias = self.padded()
        limit = CHUNK_ELEMENTS if self.hidden.is_cpu else _ACCELERATOR_ELEMENTS
        for chunk in chunks(samples, rows * vocabulary, limit):
            with torch.autocast(self.hidden.device.type, enabled=False):
                product = torch.nn.functional.linear(self.hidden[chunk], weight, bias)
            logits = product[..., :vocabulary].to(wide(product.dtype))
            labels, valid = self.labels[chunk, :, None], self.valid[chunk, :, None]
            logits -= logits.amax(-1, keepdim=True)
            target = logits.gather(-1, labels)
            if self.smoothing:
                target = target.lerp(logits.mean(-1, keepdim=True), self.smoothing)
            total = logits.exp_().sum(-1, keepdim=True)
            grads = logits.mul_(valid / total)
            counts = valid.to(grads.dtype)
            grads.scatter_add_(-1, labels, counts * (self.smoothing - 1))
            if self.smoothing:
                grads -= counts * (self.smoothing / vocabulary)
            losses = torch.where(valid, total.log() - target, 0).squeeze(-1)
            # The gradients take the place of the logits, whose padding is zero or else belongs to
            # a row that is not finite anyway. For wide dtypes they are there already.
            if product.dtype != grads.dtype:
                grads = product[..., :vocabulary].copy_(grads)
            del logits
            yield Piece(chunk, losses, grads, product @ weight if for_input else None)
            del product, grads

    def accumulate(self, out: Tensor, factors: Tensor, cancelled: Tensor | None = None) -> Tensor:
        """Adds Σ cᵢgᵢ of the weight to `out`. It forms gᵢ where `cancelled` is not zero."""
        for chunk, _, grads, _ in self.pieces():
            linear = LinearGrad(self.hidden[chunk], grads)
            whole = linear if cancelled is None else SplitGrad(linear, cancelled[chunk] > 0)
            whole.accumulate(out, factors[chunk])
            del grads, linear, whole
        return out


class _Summary(NamedTuple):
    """What the norms need of gradients that are not held, with the samples first."""

    squares: Tensor
    cancelled: Tensor
    columns: Tensor | None  # [B,T,T']: those of the tokens that a tied embedding looked up.


class LogitsGrad(OutputLayerGrad):
    """A linear layer's sample grad, times a scale `[B]`, whose output gradients are recomputed."""

    def __init__(
        self, head: Head, scales: Tensor, summary: _Summary, ids: Tensor | None, route: str
    ) -> None:
        super().__init__(head.hidden, scales)
        self._head, self._summary, self._ids, self.route = head, summary, ids, route

    def in_memory(self) -> LinearGrad:
        hidden, scales = self.tensors
        grads = torch.cat([piece.grads for piece in self._head.pieces()])
        return LinearGrad(hidden.to(scales.dtype), grads * scales[:, None, None])

    def grouped(self, layout: Regular) -> SampleGrad:
        return self.in_memory().grouped(layout)

    def kept(self) -> KeptGrad:
        return self.in_memory().kept()

    def measured(self) -> tuple[Tensor, SampleGrad]:
        return (self._summary.squares.sqrt() * self.tensors[1]).square(), self

    def cancelled(self) -> Tensor:
        return self._summary.cancelled * self.tensors[1].square()

    def cross_terms(self, ids: Tensor, grads: Tensor) -> Tensor:
        (hidden, scales), columns = self.tensors, self._summary.columns
        if self._ids is not None and columns is not None and self._ids.is_set_to(ids):
            places = torch.arange(ids.shape[1], device=ids.device).expand_as(ids)
            return LinearGrad(hidden, columns).cross_terms(places, grads) * scales
        parts = [
            LinearGrad(hidden[chunk], output_grads).cross_terms(ids[chunk], grads[chunk])
            for chunk, _, output_grads, _ in self._head.pieces()
        ]
        return torch.cat(parts) * scales

    def clipped_sum(self, factors: Tensor) -> Tensor:
        total = factors.new_zeros(self._head.weight.shape)
        self.accumulate(total, factors)
        return total

    def accumulate(self, out: Tensor, factors: Tensor) -> None:
        factors = torch.where(factors != 0, factors * self.tensors[1], 0)
        self._head.accumulate(out, factors, self._summary.cancelled)


def _tied_ids(hidden: Tensor, weight: Tensor) -> Tensor | None:
    """The ids that an embedding with this weight looked up, if there is just one such."""
    lookups = [
        node
        for node in behind(filter(None, [hidden.grad_fn]))
        if is_site_node(node) and node.kind is EmbeddingRule and node.leaves[0] is weight
    ]
    if len(lookups) != 1:
        return None
    ids = lookups[0].saved_tensors[0]
    return ids if ids.dim() == 2 and len(ids) == len(hidden) and ids.dtype == torch.int64 else None


class _Loss(torch.autograd.Function):
    """The fused loss without a clipper: an ordinary function that recomputes its logits."""

    @staticmethod
    def forward(
        ctx: Any, head: Head, clipped: bool, lookup: list[Tensor | None], *tensors: Tensor
    ) -> Tensor:
        (ids,) = lookup
        needs = (*ctx.needs_input_grad[3:], False)
        losses, input_grads, bias_grads, summaries = [], [], [], []
        for chunk, token_losses, grads, at_input in head.pieces(for_input=needs[0]):
            losses.append(token_losses.sum(1))
            if needs[0]:
                input_grads.append(at_input)
            if needs[2]:
                bias_grads.append(grads.sum(1, dtype=wide(grads.dtype)))
            if needs[1] and clipped:
                linear = LinearGrad(head.hidden[chunk], grads)
                ctx.route = linear.routed(None, can_keep=False).route
                wanted = None if ids is None else ids[chunk, None].expand(-1, grads.shape[1], -1)
                columns = None if wanted is None else grads.gather(2, wanted)
                squares, measured = linear.measured()
                cancelled = measured.cancelled()
                cancelled = torch.zeros_like(squares) if cancelled is None else cancelled
                summaries.append((squares, cancelled, columns))
                del linear, measured
            del grads
        by_field: tuple[Sequence[Any], ...] = (
            input_grads,
            bias_grads,
            *(zip(*summaries, strict=True) if summaries else [()] * 3),
        )
        joined = [
            torch.cat(list(parts)) if parts and parts[0] is not None else None for parts in by_field
        ]
        ctx.save_for_backward(*head[:-1], ids, *joined)
        ctx.smoothing = head.smoothing
        return torch.cat(losses)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, scales: Tensor) -> tuple[Tensor | None, ...]:
        saved, weight_grad = ctx.saved_tensors, None
        head, (input_grads, bias_grads) = Head._make((*saved[:5], ctx.smoothing)), saved[6:8]
        if ctx.needs_input_grad[4]:
            weight_grad = head.accumulate(scales.new_zeros(head.weight.shape), scales)
        bias_grad = None if bias_grads is None else (scales[:, None] * bias_grads).sum(0)
        grads = (_scaled(input_grads, scales), weight_grad, bias_grad)
        return None, None, None, *grads[: len(ctx.needs_input_grad) - 3]


def _scaled(input_grads: Tensor | None, scales: Tensor) -> Tensor | None:
    return None if input_grads is None else input_grads * scales[:, None, None]


@contract.site_function
class LossSite(_Loss):
    @staticmethod
    def backward(ctx: Any, scales: Tensor) -> tuple[Tensor | None, ...]:
        receiver, (_, layout, _) = contract.enter(ctx, scales)
        saved = ctx.saved_tensors
        head, (ids, input_grads, bias_grads) = Head._make((*saved[:5], ctx.smoothing)), saved[5:8]
        if receiver and layout is not None:
            sample_grads: list[Any] = [None, None]
            if ctx.needs_input_grad[4]:
                sample_grads[0] = LogitsGrad(head, scales, _Summary(*saved[8:]), ids, ctx.route)
                if type(ctx.next_functions[1][0]) is not LEAF:
                    sample_grads[0] = sample_grads[0].in_memory()
            if bias_grads is not None:
                sample_grads[1] = KeptGrad(scales[:, None] * bias_grads)
            for edge, sample_grad in zip(ctx.next_functions[1:], sample_grads, strict=False):
                if sample_grad is not None:
                    receiver.deliver(edge, by_sample(sample_grad, layout))
        return (
            None,
            None,
            None,
            _scaled(input_grads, scales),
            *[None] * (len(ctx.needs_input_grad) - 4),
        )


def summed_losses(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    labels: Tensor,
    valid: Tensor,
    smoothing: float,
) -> Tensor:
    """Each sample's summed loss `[B]`, for B > 0. It is a site if the weights have a clipper."""
    dtype = wide(hidden.dtype) if contract.is_suspended else contract.lowered_dtype(hidden, weight)
    operands = [
        None if t is None else t.detach().to(dtype or t.dtype) for t in (hidden, weight, bias)
    ]
    head = Head._make((*operands, torch.where(valid, labels, 0), valid, smoothing))
    if not torch.is_grad_enabled():
        return torch.cat([piece.losses.sum(1) for piece in head.pieces()])
    weights = [weight] if bias is None else [weight, bias]
    trainable = [one for one in weights if one.requires_grad and not contract.is_suspended]
    channel = contract.channel_of(trainable)
    if channel is None:
        return _Loss.apply(head, False, [None], hidden, *weights)
    output = LossSite.apply(head, True, [_tied_ids(hidden, weight)], hidden, *weights)
    return contract.describe(
        output, channel, LossSite, weights, row_axes=1, on_data=True, first_weight=1
    )
