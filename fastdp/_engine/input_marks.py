"""Tells which of a model's inputs are the batch, and which tensors outside it may get a gradient.

A tensor that requires a gradient and is no parameter gets its ordinary one. That is safe for an
input, whose rows each have one owner, and a leak for a tensor that all samples share.
"""

from collections.abc import Hashable

import torch
from torch import Tensor

_MARK = "_fastdp_leaf"
_ACTIVATION, _LONE_INPUT = "activation", "input"


def without_offsets(inputs: list[Tensor]) -> list[Tensor]:
    """Leaves out the int32 vectors beside one row of packed ids, which are not a larger batch."""
    if not any(x.dim() == 2 and len(x) == 1 and x.dtype == torch.int64 for x in inputs):
        return inputs
    return [x for x in inputs if x.dim() != 1 or x.dtype != torch.int32]


def is_broadcast(tensor: Tensor, others: list[Tensor]) -> bool:
    """Whether it is for all samples: `[1, ...]` beside a larger batch, or positions `[T]`."""
    if tensor.dim() == 0:
        return True
    if len(tensor) == 1:
        return any(len(other) != 1 for other in others)
    if tensor.dim() > 1 or tensor.is_floating_point() or tensor.dtype == torch.bool:
        return False
    return any(len(tensor) in other.shape[1:] for other in others) and bool(
        (tensor.diff() == 1).all()
    )


def mark_activation(tensor: Tensor) -> None:
    """Notes that a tensor was computed from the batch, in the forward, before it became a leaf.

    It is never refused, and gets a gradient only if it proves to be batch-first.
    """
    vars(tensor)[_MARK] = _ACTIVATION


def is_activation(leaf: Tensor) -> bool:
    return vars(leaf).get(_MARK) == _ACTIVATION


def mark_lone_input(inputs: list[Tensor]) -> None:
    """Notes the model's argument if it requires a gradient and is the only tensor."""
    if len(inputs) == 1 and inputs[0].requires_grad and inputs[0].is_leaf:
        vars(inputs[0]).setdefault(_MARK, _LONE_INPUT)


def is_lone_input(leaf: Tensor) -> bool:
    return vars(leaf).get(_MARK) == _LONE_INPUT


def form_of(leaf: Tensor) -> Hashable:
    """What an input has in common with itself in a batch of another size and length."""
    return leaf.dtype, leaf.dim(), leaf.shape[1:][-1:]
