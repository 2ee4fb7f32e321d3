"""Refuses a step of any ordinary optimizer on parameters whose steps are being accounted."""

import functools
import weakref
from typing import Any, Protocol

from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from fastdp._engine.clipped_sum import ClippedSum
from fastdp.errors import FastDPError


class Accounted(Protocol):
    sum: ClippedSum


_accounted: weakref.WeakSet[Accounted] = weakref.WeakSet()


def guard(step: Accounted) -> None:
    """Guards the parameters of `step.sum` for as long as `step` lives and the clipper is on."""
    _install()
    _accounted.add(step)


@functools.cache
def _install() -> None:
    # For good: the collector could otherwise remove the hook while torch runs through the hooks.
    register_optimizer_step_pre_hook(_before_step)


def _wraps_private(optimizer: Any) -> bool:
    """Whether it hands its steps to a `DPOptimizer`, as a lookahead or a trainer's wrapper does."""
    held = vars(optimizer)
    inner = (one for one in held.values() if isinstance(one, Optimizer) and one is not optimizer)
    return "__fastdp_step__" in held or any(map(_wraps_private, inner))


def _before_step(optimizer: Optimizer, *_: Any) -> None:
    sums = [step.sum for step in _accounted if step.sum.is_attached]
    sums = [clipped for clipped in sums if not clipped.is_being_applied]
    if not sums or _wraps_private(optimizer):
        return
    held = {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}
    for slot in (slot for clipped in sums for slot in clipped.slots if id(slot.stored) in held):
        if slot.stored.requires_grad or slot.stored.grad is not None:
            raise FastDPError(
                f"{type(optimizer).__name__} was stepped directly on parameter {slot.name!r}, "
                "which adds no noise and is not accounted. Call step() on the DPOptimizer: the one "
                "that make_private returned, or that the trainer passes to its hooks. For a new "
                "optimizer, or a list of several, call make_private again. To end private "
                "training, call to_standard_module() on its model, or clipper.remove()."
            )
