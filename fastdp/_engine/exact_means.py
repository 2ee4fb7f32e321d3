"""Undoes a scalar loss's mean over samples without rounding, for models that compute in 16 bits.

Seeding the backward pass with B undoes a division by B only up to rounding. In 16 bits that
rounding scales all samples' gradients alike, by a factor that changes with B. So the nodes that
divide by a count are made to divide by one sample's share of that count instead.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fastdp._engine.graph import Survey
from fastdp._torch_compat import nodes, saved_values

Grads = Sequence[Tensor | None]


def has_16_bits(survey: Survey) -> bool:
    """Whether a gradient on its way to a parameter is rounded to 16 bits."""
    outputs = (output for node in survey.edges for output in nodes.outputs_of(node))
    # An output that is not differentiable has no metadata to read.
    return any(output.dtype.itemsize == 2 for output in outputs if output.shape != [0])


def _spread(results: Grads, grad: Tensor) -> Grads:
    return tuple(None if one is None else grad.expand(one.shape).to(one.dtype) for one in results)


def dividing_by(share: float, node: Any) -> Callable[[Grads, Grads], Grads | None]:
    """A hook for a mean, a quotient or a loss function, which divides by `share` in its place."""
    is_loss = nodes.operation(node) not in (nodes.MEAN, nodes.DIVIDE)
    # Read now, as a checkpoint gives each saved tensor out only once in a pass.
    summed, inputs = saved_values.summed_loss(node) if is_loss else (None, [])

    def hook(results: Grads, given: Grads) -> Grads | None:
        if given[0] is None:
            return None
        grad = given[0] / share
        if summed is None:
            return _spread(results, grad)
        wanted = [x for x, result in zip(inputs, results, strict=True) if result is not None]
        found = iter(torch.autograd.grad(summed, wanted, grad, retain_graph=True))
        return tuple(None if result is None else next(found) for result in results)

    return hook
