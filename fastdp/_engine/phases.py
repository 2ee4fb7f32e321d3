"""Names the phases of a step, for `fastdp.profile` and for `torch.profiler`."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from torch.autograd import profiler

from fastdp._engine.parameters import Slot
from fastdp._torch_compat.runtime import is_profiling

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
Span = contextlib.AbstractContextManager[Any]


_NOTHING = contextlib.nullcontext()


def named_range(phase: str) -> Span:
    return profiler.record_function(f"fastdp: {phase}")


class Phases:
    """Marks the phases of one clipper's steps. Spans nest, and time belongs to the innermost."""

    def __init__(self) -> None:
        self.recorder: Callable[[str, Sequence[Slot]], Span] | None = None

    def span(self, phase: str, slots: Sequence[Slot] = ()) -> Span:
        """Returns a context for one phase of the work for the parameters in `slots`."""
        if self.recorder is not None:
            return self.recorder(phase, slots)
        return named_range(phase) if is_profiling() else _NOTHING

    def each(self, phase: str, slots: Iterable[Slot]) -> Iterable[Slot]:
        """Gives a loop over `slots` a span for each. It enters no context that nobody sees."""
        if self.recorder is None and not is_profiling():
            return slots
        return self._spanned(phase, slots)

    def _spanned(self, phase: str, slots: Iterable[Slot]) -> Iterator[Slot]:
        for slot in slots:
            with self.span(phase, (slot,)):
                yield slot
