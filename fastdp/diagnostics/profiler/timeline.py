"""Gives every moment of a training loop to one phase, and adds them up step by step."""

from collections import Counter, defaultdict, deque
from collections.abc import Callable, Sequence
from typing import Any

from fastdp._engine.parameters import Slot
from fastdp._engine.phases import CHECKS, FORWARD, STEP, Span, named_range
from fastdp._torch_compat.runtime import is_profiling
from fastdp.diagnostics.profiler.clocks import Clock
from fastdp.ops import backends

OUTSIDE = "rest of the loop"
# A phase, and the parameters that its work is for.
Owner = tuple[str, tuple[Slot, ...]]
_OUTSIDE: Owner = (OUTSIDE, ())
_FORWARD: Owner = (FORWARD, ())


class Tally:
    """The seconds of whole steps after warm-up, where a step ends with the phase `last`."""

    def __init__(self, last: str, warm_up: int) -> None:
        self.last, self.warm_up = last, warm_up
        self.seconds: defaultdict[Owner, float] = defaultdict(float)
        self.ended = 0
        self._open: defaultdict[Owner, float] = defaultdict(float)

    @property
    def steps(self) -> int:
        return max(self.ended - self.warm_up, 0)

    def add(self, seconds: list[tuple[Owner, float]], phase: str) -> None:
        for owner, some in seconds:
            self._open[owner] += some
        if phase == self.last:
            self.ended += 1
            if self.steps:
                for owner, some in self._open.items():
                    self.seconds[owner] += some
            self._open.clear()


class Timeline:
    """A recorder for `Phases`. It is its own span, to cost little in a small model's step."""

    def __init__(self, clock: Clock, warm_up: int, after_backward: Callable[[], None]) -> None:
        self._clock, self._warm_up, self._after_backward = clock, warm_up, after_backward
        self._tallies = Tally(STEP, warm_up), Tally(CHECKS, warm_up)
        self._ends: Counter[str] = Counter()
        self.backends: defaultdict[Owner, set[str]] = defaultdict(set)
        # Whether a backward came without a call of the model, as under torch.compile.
        self.missed_forward = False
        self._stack: list[Owner] = [_OUTSIDE]
        self._ranges: list[Span | None] = [None]
        self._intervals: list[tuple[Owner, Any, Any]] = []
        # The intervals up to the end of each outermost span, until the device has been through it.
        self._unread: deque[tuple[list[tuple[Owner, Any, Any]], str]] = deque()
        self._kernels = dict(backends.last_used)
        backends.last_used.clear()
        clock.reset_peak()
        self._since = clock.resume()

    @property
    def tally(self) -> Tally:
        """The times by optimizer step, or by backward call in a loop with no `DPOptimizer`."""
        self._read(wait=True)
        return self._tallies[0] if self._tallies[0].ended else self._tallies[1]

    def begin_forward(self) -> None:
        """Starts the forward phase. It lasts until the next span, so it includes the loss."""
        if self._stack == [_OUTSIDE]:
            self._cut(self._clock.stop())
            self._stack[0], self._ranges[0] = _FORWARD, _open_range(FORWARD)
            self._since = self._clock.resume()

    def __call__(self, phase: str, slots: Sequence[Slot]) -> "Timeline":
        now = self._clock.stop()
        if phase == CHECKS and self._stack == [_OUTSIDE]:
            self._stack[0], self.missed_forward = _FORWARD, True
        self._cut(now)
        self._end_forward()
        self._stack.append((phase, tuple(slots)))
        self._ranges.append(_open_range(phase))
        return self

    def __enter__(self) -> None:
        self._since = self._clock.resume()

    def __exit__(self, error: object, value: object, traceback: object) -> None:
        self._cut(self._clock.stop())
        phase = self._stack.pop()[0]
        _close_range(self._ranges.pop())
        if len(self._stack) == 1 and error is None:
            self._end_outermost(phase)
        self._since = self._clock.resume()

    def close(self) -> None:
        self._end_forward()
        self._read(wait=True)
        backends.last_used.update(self._kernels | backends.last_used)

    def _end_forward(self) -> None:
        _close_range(self._ranges[0])
        self._stack[0], self._ranges[0] = _OUTSIDE, None

    def _cut(self, now: Any) -> None:
        owner = self._stack[-1]
        self._intervals.append((owner, self._since, now))
        if backends.last_used:
            self.backends[owner].update(backends.last_used.values())
            self._kernels.update(backends.last_used)
            backends.last_used.clear()

    def _end_outermost(self, phase: str) -> None:
        self._unread.append((self._intervals, phase))
        self._intervals = []
        self._read(wait=False)
        self._ends[phase] += 1
        if phase in (STEP, CHECKS) and self._ends[phase] == self._warm_up:
            self._clock.reset_peak()
        if phase == CHECKS:
            self._after_backward()

    def _read(self, wait: bool) -> None:
        while self._unread and self._clock.is_known(self._unread[0][0][-1][2], wait):
            intervals, phase = self._unread.popleft()
            seconds = [(owner, self._clock.seconds(a, b)) for owner, a, b in intervals]
            # Once there are optimizer steps, the count by backward calls is of no use.
            for tally in self._tallies[: 1 if self._tallies[0].ended else 2]:
                tally.add(seconds, phase)


def _open_range(phase: str) -> Span | None:
    if not is_profiling():
        return None
    span = named_range(phase)
    span.__enter__()
    return span


def _close_range(span: Span | None) -> None:
    if span is not None:
        span.__exit__(None, None, None)
