"""Runs a piece of an autograd graph backward for many gradients, and leaves the graph intact."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

Ends = Sequence[Tensor | GradientEdge]

# Per-sample gradients are made for a few samples at a time, about this many elements.
CHUNK_ELEMENTS = 1 << 24


def chunks(samples: int, elements_each: int, limit: int = CHUNK_ELEMENTS) -> list[slice]:
    step = max(1, limit // max(elements_each, 1))
    return [slice(start, start + step) for start in range(0, samples, step)]


def vjp(outputs: Ends, inputs: Ends, grads: Sequence[Tensor]) -> tuple[Tensor | None, ...]:
    found = torch.autograd.graph._engine_run_backward(
        tuple(outputs), tuple(grads), True, False, tuple(inputs), True, accumulate_grad=False
    )
    return tuple(grad.to_dense() if grad is not None and grad.is_sparse else grad for grad in found)


def stacked(each: Sequence[Sequence[Tensor | None]]) -> list[Tensor | None]:
    """From the gradients of each sample to the per-sample gradients of each input."""
    columns: list[Any] = list(zip(*each, strict=True))
    return [None if column[0] is None else torch.stack(column) for column in columns]


def looped_vjp(outputs: Ends, inputs: Ends, grads: Sequence[Tensor]) -> list[Tensor | None]:
    """`vjp` for each index of the first axis of `grads`."""
    return stacked([vjp(outputs, inputs, one) for one in zip(*grads, strict=True)])


def vectorised_vjp(outputs: Ends, inputs: Ends, grads: Sequence[Tensor]) -> list[Tensor | None]:
    """The same in one call. Only for simple nodes: vmap gets cdist's backward silently wrong."""

    def present(*one: Tensor) -> dict[int, Tensor]:
        return {i: grad for i, grad in enumerate(vjp(outputs, inputs, one)) if grad is not None}

    found = torch.func.vmap(present)(*grads)
    return [found.get(i) for i in range(len(inputs))]
