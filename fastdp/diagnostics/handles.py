"""Reaches a clipper from whatever a training script holds, and borrows its backward."""

from collections.abc import Callable
from typing import Any, TypeVar

from torch import Tensor

from fastdp._clipper_core import ClipperCore
from fastdp._distributed.ddp import unwrapped
from fastdp._engine.backward import PreparedBackward
from fastdp._engine.model_outputs import calls_behind
from fastdp._torch_compat.runtime import without_subclass_functions
from fastdp.privacy.optimizer import DPOptimizer, wrapper_chain

Result = TypeVar("Result")


def core_of(source: Any) -> ClipperCore:
    """The core of the clipper that `source` is, or holds."""
    found = wrapper_chain(source)[-1]
    found = found.clipper if isinstance(found, DPOptimizer) else unwrapped(found)
    core = getattr(found, "__fastdp_core__", None)
    if core is None:
        raise TypeError(
            "clipper must be a fastdp.Clipper, a NormMonitor, a DPOptimizer or the model that "
            f"make_private returned, not {type(source).__name__}"
        )
    return core


def look_at(
    core: ClipperCore, losses: Any, keep: Tensor | None, look: Callable[[PreparedBackward], Result]
) -> Result | None:
    """Makes all the checks of a backward call, then returns `look` of it in place of clipping.

    Nothing is written or accounted for. An empty batch that has no graph gives None.
    """
    losses, results = getattr(losses, "loss_per_sample", losses), list[Result]()

    def action(prepared: PreparedBackward) -> None:
        results.append(look(prepared))

    with without_subclass_functions():
        if not isinstance(losses, Tensor) or losses.dim():
            core.backward(losses, keep, action)
            return results[0] if results else None
        if keep is not None:
            raise ValueError("keep needs one loss per sample, not a scalar")
        core.refresh()
        # Not `losses.backward()`: the loss of another model would be written to its `.grad`.
        calls = calls_behind(losses)
        if not (calls and core.scalar_backward(losses, calls, {}, action)):
            raise ValueError(
                "A scalar loss must be computed, with gradients on, from what the clipper's "
                "uncompiled model(...) returned. Otherwise give one loss per sample."
            )
    return results[0]
