"""Names the phases of a step, for `fastdp.profile` and for `torch.profiler`."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

from torch.autograd import profiler

from fastdp.clipping.slots import Slot

FORWARD, CHECKS, BACKWARD, NORMS, SECOND_BACKWARD, SUMS, NOISE, STEP = PHASES = (
    "forward",
    "checks and probe",
    "backward",
    "per-sample norms",
    "second backward",
    "clip and accumulate",
    "noise",
    "optimizer step",
)
Span = AbstractContextManager[Any]


class _Nothing:
    # A built-in that takes any arguments and returns something false: no Python frame is entered.
    __enter__ = __exit__ = "".format


_NOTHING: Any = _Nothing()


def named_range(phase: str) -> Span:
    return profiler.record_function(f"fastdp: {phase}")


class Phases:
    """The spans of one clipper. They nest, and time belongs to the innermost."""

    def __init__(self) -> None:
        self.recorder: Callable[[str, Sequence[Slot]], Span] | None = None

    def span(self, phase: str, slots: Sequence[Slot] = ()) -> Span:
        """`slots` are the parameters that the work is for."""
        if self.recorder is not None:
            return self.recorder(phase, slots)
        return named_range(phase) if profiler._is_profiler_enabled else _NOTHING
