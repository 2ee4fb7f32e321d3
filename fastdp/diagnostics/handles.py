"""Reaches a clipper from whatever a training script holds, and borrows its backward."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

from fastdp.clipper import Clipper
from fastdp.clipping.schedules import Job
from fastdp.nn.replicas import unwrapped
from fastdp.privacy.optimizer import wrapper_chain

Result = TypeVar("Result")


def clipper_of(source: Any) -> Clipper:
    found = wrapper_chain(source)[-1]
    found = getattr(unwrapped(found), "_clipper", found)
    if not isinstance(found, Clipper):
        raise TypeError(
            "clipper must be a fastdp.Clipper, a NormMonitor, a DPOptimizer or the model that "
            f"make_private returned, not {type(source).__name__}"
        )
    return found


def clips(clipper: Clipper) -> bool:
    """The clipper inside a `NormMonitor` is diverted for good."""
    return clipper._diversion is None


def _backward(clipper: Clipper, losses: Tensor, keep: Tensor | None) -> None:
    with torch._C.DisableTorchFunctionSubclass():
        if not isinstance(losses, Tensor) or losses.dim():
            clipper.backward(losses, keep)
            return
        if keep is not None:
            raise ValueError("keep needs one loss per sample, not a scalar")
        clipper._refresh()
        # Not `losses.backward()`: the loss of another model would be written to its `.grad`.
        calls = vars(losses).get("_calls")
        if not (calls and clipper._scalar_backward(losses, calls, {})):
            raise ValueError(
                "A scalar loss must be computed, with gradients on, from what the clipper's "
                "uncompiled model(...) returned. Otherwise give one loss per sample."
            )


def look_at(
    clipper: Clipper, losses: Any, keep: Tensor | None, look: Callable[[Job], Result]
) -> Result | None:
    """Makes all the checks of a backward, then runs `look` in its place.

    Nothing is written or accounted for. An empty batch that has no graph gives None.
    """
    results: list[Result] = []
    earlier, clipper._diversion = clipper._diversion, lambda job: results.append(look(job))
    try:
        _backward(clipper, getattr(losses, "loss_per_sample", losses), keep)
    finally:
        clipper._diversion = earlier
    return results[0] if results else None
