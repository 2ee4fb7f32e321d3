"""Runs a piece of an autograd graph backward for many gradients, and leaves the graph intact."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

from fastdp._torch_compat.runtime import run_backward

Ends = Sequence[Tensor | GradientEdge]

# Per-sample gradients are made for a few samples at a time, about this many elements.
CHUNK_ELEMENTS = 1 << 24


def chunks(samples: int, elements_each: int, limit: int = CHUNK_ELEMENTS) -> list[slice]:
    """Splits the samples into runs of about `limit` elements, and at least one sample."""
    step = max(1, limit // max(elements_each, 1))
    return [slice(start, start + step) for start in range(0, samples, step)]


def vjp(outputs: Ends, inputs: Ends, grads: Sequence[Tensor]) -> tuple[Tensor | None, ...]:
    """Returns the dense gradients at `inputs`, given `grads` at `outputs`."""
    found = run_backward(outputs, grads, inputs, retain_graph=True)
    return tuple(grad.to_dense() if grad is not None and grad.is_sparse else grad for grad in found)


def stacked(each: Sequence[Sequence[Tensor | None]]) -> list[Tensor | None]:
    """Turns a list of gradients for each sample into per-sample gradients for each input."""
    columns: list[Any] = list(zip(*each, strict=True))
    return [None if column[0] is None else torch.stack(column) for column in columns]


def looped_vjp(outputs: Ends, inputs: Ends, grads: Sequence[Tensor]) -> list[Tensor | None]:
    """`vjp` for each index of the first axis of `grads`."""
    return stacked([vjp(outputs, inputs, one) for one in zip(*grads, strict=True)])


def vectorised_vjp(outputs: Ends, inputs: Ends, grads: Sequence[Tensor]) -> list[Tensor | None]:
    """`looped_vjp` in one call. Only for simple nodes: vmap gets cdist's backward wrong."""

    def present(*one: Tensor) -> dict[int, Tensor]:
        return {i: grad for i, grad in enumerate(vjp(outputs, inputs, one)) if grad is not None}

    found = torch.func.vmap(present)(*grads)
    return [found.get(i) for i in range(len(inputs))]
