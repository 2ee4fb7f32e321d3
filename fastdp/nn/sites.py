"""Makes sites out of the operands of intercepted functions."""

import contextlib
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fastdp.clipping import expansion, rules
from fastdp.clipping.merging import Part
from fastdp.clipping.ruled import run_site
from fastdp.clipping.site import LEAF
from fastdp.nn.origins import DATA, WEIGHT, mark_data, mark_weight, origin


def is_checkpointed() -> bool:
    return torch._C._autograd._top_saved_tensors_default_hooks(False) is not None


def outside_checkpoints() -> contextlib.AbstractContextManager[Any]:
    """For graphs that are run backward on their own: each run would repeat the whole segment."""
    if not is_checkpointed():
        return contextlib.nullcontext()
    return torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda tensor: tensor)


def _only_views(node: Any) -> bool:
    """A custom function may return a view, and do anything in backward."""
    while type(node) is not LEAF:
        if node is None or isinstance(node, torch.autograd.function.FunctionCtx):
            return False
        node = node.next_functions[0][0]
    return True


def _unviewed(weight: Tensor | None) -> tuple[Any, Part | None]:
    """A contiguous view of a parameter as that parameter and the part, which needs no chain."""
    if weight is None or (base := weight._base) is None:
        return weight, None
    if not (base.is_leaf and base.is_contiguous() and weight.is_contiguous()):
        return weight, None
    if weight.dtype != base.dtype or not weight.numel() or not _only_views(weight.grad_fn):
        return weight, None
    start = int(weight.storage_offset() - base.storage_offset())
    return base, None if weight.shape == base.shape else Part(start, tuple(weight.shape))


class Sites:
    """For one clipper. Every result is marked with its origin."""

    def __init__(self, channel: int) -> None:
        self.channel = channel

    def is_data(self, value: Any) -> bool:
        return isinstance(value, Tensor) and origin(value, self.channel) == DATA

    def is_weight(self, value: Any) -> bool:
        return isinstance(value, Tensor) and origin(value, self.channel) == WEIGHT

    def marked(self, tensor: Tensor, on_data: bool) -> Tensor:
        return mark_data(tensor) if on_data else mark_weight(tensor, self.channel)

    def run(self, rule: rules.Rule, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        """`weight` and `bias` are not sample data."""
        with torch._C.DisableTorchFunction():
            return self._run(rule, x, weight, bias)

    def _run(self, rule: rules.Rule, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        on_data = self.is_data(x)
        if not (weight.requires_grad or (bias is not None and bias.requires_grad)):
            return self.marked(rule.forward(x, weight, bias), on_data)
        (weight, weight_part), (bias, bias_part) = _unviewed(weight), _unviewed(bias)
        parts = (weight_part, bias_part)
        return self.marked(run_site(self.channel, rule, x, weight, bias, on_data, parts), on_data)

    def linear(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        """`weight` is `[p,d]`, and perhaps the transpose of what is stored."""
        if x.dim() == 1:
            on_data = self.is_data(x)
            return self.marked(self.linear(self.marked(x[None], on_data), weight, bias)[0], on_data)
        transposed = not weight.is_contiguous() and weight.T.is_contiguous()
        return self.run(rules.LinearRule(transposed), x, weight.T if transposed else weight, bias)

    def expand(self, weight: Tensor, shape: Sequence[int], on_data: bool) -> Tensor:
        return self.marked(
            expansion.expand(self.channel, *_unviewed(weight), shape, on_data), on_data
        )
