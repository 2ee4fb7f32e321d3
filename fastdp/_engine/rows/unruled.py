"""Carries owners through the nodes that have no rule.

One of torch's own is probed alone, in every step. A custom function may have side effects and a
compiled graph is large, so their inputs' owners are guessed, and `probe` checks the guess.
"""

import itertools
import math
import operator
from typing import Any

import torch
from torch import Tensor

from fastdp._engine.rows import group_testing, ownership
from fastdp._engine.rows.ownership import NO_GRADIENT, SHARED, UNPROVED, Owners, Shape, State
from fastdp._engine.rows.slice_rules import States, Step
from fastdp._engine.transfers import queued_to
from fastdp._torch_compat import nodes

# Not one that users choose, or the test gradient might follow their data.
_SEED = 0x5EED0F17


def _leading_sizes(shape: Shape) -> set[int]:
    return set(itertools.accumulate(shape, operator.mul))


def _with_rows_kept(owners: Owners, output: Shape, shape: Shape) -> State:
    """The input's state if it starts with the same rows as the output, perhaps folded."""
    if owners.count == 1:
        return owners
    rows = math.prod(output) // owners.inner
    if all(size % rows for size in _leading_sizes(output) & _leading_sizes(shape)):
        return UNPROVED
    return Owners(math.prod(shape) // rows, owners.count, owners.table)


def guessed(step: Step) -> States:
    """The inputs' states if the node leaves rows where they are, as most custom functions do."""
    if step.outputs == step.inputs:
        return step.owners
    states: list[State | None] = []
    for shape in step.inputs:
        state: State = NO_GRADIENT
        for owners, output in zip(step.owners, step.outputs, strict=True) if shape else ():
            found = _with_rows_kept(owners, output, shape or ())
            state = ownership.joined(state, found, shape or (), step.samples)
        states.append(None if shape is None else state if shape else UNPROVED)
    return states


def _answer(grad: Tensor | None, by_element: bool) -> Tensor | None:
    """Bool, on the host: which elements have a gradient, or which rows along the last axis."""
    if grad is None:
        return None
    found = grad.nan_to_num(0, 0, 0) != 0
    return (found if by_element or grad.dim() < 2 else found.any(-1, keepdim=True)).cpu()


def probed(step: Step, device: torch.device | None = None) -> States:
    """Runs the node alone, for halves of the batch. The result holds for this step's values.

    `device` is where to run it, if the node saves no tensor.
    """
    masks, generator = group_testing.halves(step.samples), None
    seeds, grids = [], []
    for number, like in enumerate(nodes.outputs_of(step.node)):
        place: dict[str, Any] = {"dtype": like.dtype, "device": device or like.device}
        # A constant gradient could vanish in the node, as it does in a softmax.
        generator = generator or torch.Generator(place["device"]).manual_seed(_SEED)
        seeds.append(torch.rand(like.shape, generator=generator, **place) + 0.5)
        grids.append(queued_to(step.grid(number), place["device"]))
    by_element = step.varies(len(step.outputs[0]) - 1)
    answers = []
    for only in masks:
        switches = (ownership.is_switched_on(grid, only) for grid in grids)
        grads = step.node(*map(torch.mul, seeds, switches))
        grads = grads if isinstance(grads, tuple) else (grads,)
        if any(
            grad is not None and (grad.is_nested or grad.layout != torch.strided) for grad in grads
        ):
            return [UNPROVED] * len(grads)
        answers.append([_answer(grad, by_element) for grad in grads])
    return [
        shape if shape is None else _decoded(step, shape, guess, grad, found, masks)
        for shape, guess, grad, *found in zip(
            step.inputs, guessed(step), grads, *answers, strict=True
        )
    ]


def _decoded(
    step: Step, shape: Shape, guess: Any, grad: Tensor | None, answers: list[Any], masks: Tensor
) -> State:
    if grad is None:
        return NO_GRADIENT
    grid = group_testing.owners_of(torch.stack(answers), masks)
    found = ownership.of_grid(grid, grad.shape, step.samples)
    # Autograd sums a gradient that is larger than its input.
    state = ownership.broadcast_from(found, list(grad.shape), shape, step.samples)
    if isinstance(state, Owners) and isinstance(guess, Owners):
        # The guess also places the rows that gave no answer, such as those of NaN.
        listed = guess.grid(shape).cpu()
        agrees = ownership.either(listed, state.grid(shape)) == listed
        if agrees.all() and (listed != SHARED).all():
            return guess
    return state if grad.isfinite().all() else UNPROVED
