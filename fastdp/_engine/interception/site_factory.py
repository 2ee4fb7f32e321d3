"""Makes sites out of the operands of intercepted functions."""

import contextlib
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fastdp._engine.graph import walk
from fastdp._engine.interception.origins import DATA, WEIGHT, mark_data, mark_weight, origin
from fastdp._engine.sample_grads.shared import Part
from fastdp._engine.sites import broadcast, rules
from fastdp._engine.sites.layer import run_site
from fastdp._torch_compat.nodes import is_custom_function
from fastdp._torch_compat.runtime import pack_hook, without_torch_function
from fastdp._torch_compat.tensors import base_of


def is_checkpointed() -> bool:
    return pack_hook() is not None


def outside_checkpoints() -> contextlib.AbstractContextManager[Any]:
    """Saves tensors plainly, or each backward of a small graph would rerun the whole checkpoint."""
    if not is_checkpointed():
        return contextlib.nullcontext()
    return torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda tensor: tensor)


def _only_views(head: Any) -> bool:
    """Whether no custom function made a view: it may do anything in backward."""
    if head is None:
        return False
    return walk([head], lambda n: None if is_custom_function(n) else n.next_functions) is not None


def _unviewed(weight: Tensor | None) -> tuple[Any, Part | None]:
    """Returns a contiguous view of a parameter as that parameter and the part: no chain needed."""
    if weight is None or (base := base_of(weight)) is None:
        return weight, None
    if not (base.is_leaf and base.is_contiguous() and weight.is_contiguous()):
        return weight, None
    if weight.dtype != base.dtype or not weight.numel() or not _only_views(weight.grad_fn):
        return weight, None
    start = int(weight.storage_offset() - base.storage_offset())
    return base, None if weight.shape == base.shape else Part(start, tuple(weight.shape))


class Sites:
    """Makes the sites of one clipper, and marks each result with its origin."""

    def __init__(self, channel: int) -> None:
        self.channel = channel

    def is_data(self, value: Any) -> bool:
        return isinstance(value, Tensor) and origin(value, self.channel) == DATA

    def is_weight(self, value: Any) -> bool:
        return isinstance(value, Tensor) and origin(value, self.channel) == WEIGHT

    def marked(self, tensor: Tensor, on_data: bool) -> Tensor:
        return mark_data(tensor) if on_data else mark_weight(tensor, self.channel)

    def run(self, rule: rules.Rule, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        """Runs a layer's rule as a site. Neither `weight` nor `bias` may be sample data."""
        with without_torch_function():
            return self._run(rule, x, weight, bias)

    def _run(self, rule: rules.Rule, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        on_data = self.is_data(x)
        if not (weight.requires_grad or (bias is not None and bias.requires_grad)):
            return self.marked(rule.forward(x, weight, bias), on_data)
        (weight, weight_part), (bias, bias_part) = _unviewed(weight), _unviewed(bias)
        parts = (weight_part, bias_part)
        return self.marked(run_site(self.channel, rule, x, weight, bias, on_data, parts), on_data)

    def linear(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        """`F.linear` as a site. `weight [p,d]` may be the transpose of what is stored."""
        if x.dim() == 1:
            on_data = self.is_data(x)
            return self.marked(self.linear(self.marked(x[None], on_data), weight, bias)[0], on_data)
        transposed = not weight.is_contiguous() and weight.T.is_contiguous()
        return self.run(rules.LinearRule(transposed), x, weight.T if transposed else weight, bias)

    def expand(self, weight: Tensor, shape: Sequence[int], on_data: bool) -> Tensor:
        return self.marked(
            broadcast.expand(self.channel, *_unviewed(weight), shape, on_data), on_data
        )
