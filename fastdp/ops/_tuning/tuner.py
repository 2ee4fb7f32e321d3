"""Checks and times the backends on the first call of each class of shapes."""

import functools
import itertools
import math
import textwrap
import time
import warnings
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, TypeVar

import torch

from fastdp.kernels.kernel import Kernel
from fastdp.ops._tuning import comparison, miniature, signatures, synthetic
from fastdp.ops._tuning.shape_classes import classify, exact_form

REFERENCE = "torch"
# The most elements in a call that is checked, and in one that is timed. The smaller limits are for
# when memory runs out.
ELEMENT_LIMITS = (1 << 25, 1 << 21, 1 << 17)
TIMED_ELEMENT_LIMITS = (1 << 28, 1 << 24)
_ROUNDS, _CALLS_A_ROUND, _SECONDS = 5, 3, 0.2
_MOST_RECENT = 1024

# Keyed by the backend's name, followed by a label for a variant.
Kernels = dict[str, Kernel]
Result = TypeVar("Result")


def _on_device_clock(device: torch.device, work: Callable[[], None]) -> float:
    """Times `work` with CUDA events, including any gaps in which the GPU waits for the host."""
    stream = torch.cuda.current_stream(device)
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    torch.cuda.synchronize(device)
    start.record(stream)
    work()
    end.record(stream)
    end.synchronize()
    return start.elapsed_time(end) / 1e3


def _is_capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def _first_that_fits(trial: Callable[[Any], Result], forms: Iterator[Any]) -> Result:
    """Runs `trial` on each of `forms` in turn, until one does not run out of memory."""
    form = next(forms)
    while True:
        try:
            return trial(form)
        except torch.OutOfMemoryError:
            if (form := next(forms, None)) is None:
                raise


class Tuner:
    """Picks the fastest correct kernel for each class of shapes, and drops kernels that fail.

    Both last as long as the process. GPU work is timed with CUDA events, unless `clock` is given.
    """

    def __init__(self, clock: Callable[[], float] | None = None) -> None:
        self._clock = clock
        self._choices: dict[Hashable, list[tuple[tuple[int, ...], str]]] = {}
        # The choices for some exact calls, which a model's layers repeat.
        self._recent: dict[Hashable, tuple[str, Kernel, bool]] = {}
        # Why each was dropped, keyed by kernel name, backend or variant, and device.
        self.dropped: dict[tuple[str, str, torch.device], str] = {}

    def run(
        self,
        name: str,
        device: torch.device,
        candidates: Sequence[tuple[str, Kernel]],
        args: Sequence[Any],
    ) -> tuple[str, Any]:
        """Runs a call on its class's best backend, and returns that backend's name and the result.

        `candidates` must end with the reference.
        """
        form = exact_form(name, args)
        key = None if form is None else (device, form, *candidates)
        if (choice := self._recent.get(key)) is None:
            choice = self._choose(name, device, candidates, args)
            if key is not None and not (choice[2] or _is_capturing(device)):
                if len(self._recent) == _MOST_RECENT:
                    self._recent.clear()
                self._recent[key] = choice
        backend, kernel, is_new = choice
        try:
            result = kernel.run(*args)
        except Exception as error:
            # A kernel that passed its check can still fail to compile for other sizes.
            if backend == REFERENCE or isinstance(error, torch.OutOfMemoryError):
                raise
            self._drop(name, backend, device, error)
            if signatures.written(signatures.named(name, args)):
                # It may have added part of the sum already, which a retry would add again.
                raise
        else:
            if is_new and (adding := signatures.adding_to(result, name, args)):
                # Tune the accumulating form now, so that a later split batch does not stall on it.
                self._choose(name, device, candidates, adding)
            return backend.partition(" ")[0], result
        return self.run(name, device, candidates, args)

    def _choose(
        self,
        name: str,
        device: torch.device,
        candidates: Sequence[tuple[str, Kernel]],
        args: Sequence[Any],
    ) -> tuple[str, Kernel, bool]:
        """Returns the name and the kernel to use, and whether this call had to tune its class."""
        kernels: Kernels = {}
        distinct = signatures.one_layer_of_each_form(signatures.named(name, args)).values()
        for backend, kernel in candidates:
            kernels |= kernel.accepting(backend, *distinct)
        kernels = self._left(name, device, kernels)
        if len(kernels) == 1:
            return REFERENCE, kernels[REFERENCE], False
        shapes = classify(name, args)
        for sizes, backend in self._choices.get((device, shapes.fixed, *kernels), ()):
            if shapes.is_near(sizes):
                return backend, kernels[backend], False
        if _is_capturing(device):
            # A trial would wait for the device, and become part of the CUDA graph.
            return REFERENCE, kernels[REFERENCE], False
        with torch.no_grad(), torch.autocast(device.type, enabled=False):
            backend = self._tune(name, device, kernels, args)
        key = (device, shapes.fixed, *self._left(name, device, kernels))
        self._choices.setdefault(key, []).append((shapes.sizes, backend))
        return backend, kernels[backend], True

    def _left(self, name: str, device: torch.device, kernels: Kernels) -> Kernels:
        """Returns the kernels that have not been dropped."""
        return {key: kernels[key] for key in kernels if (name, key, device) not in self.dropped}

    def _tune(self, name: str, device: torch.device, kernels: Kernels, args: Sequence[Any]) -> str:
        def small() -> Iterator[Any]:
            return (miniature.within(name, args, limit) for limit in ELEMENT_LIMITS)

        _first_that_fits(functools.partial(self._check, name, device, kernels), small())
        kernels = self._left(name, device, kernels)
        is_fixed = signatures.must_repeat(name) or torch.are_deterministic_algorithms_enabled()
        if len(kernels) == 1 or is_fixed:
            # Backends round differently, so a choice by timing would not repeat in another run.
            return next(iter(kernels))
        real = (miniature.with_fewer_samples(name, args, limit) for limit in TIMED_ELEMENT_LIMITS)
        race = functools.partial(self._race, name, device, kernels)
        seconds = _first_that_fits(race, itertools.chain(real, small()))
        return min(seconds, key=seconds.__getitem__)

    def _check(self, name: str, device: torch.device, kernels: Kernels, form: Any) -> None:
        compare = comparison.Comparison(name, synthetic.like(name, form, device))
        for backend, kernel in self._left(name, device, kernels).items():
            if backend == REFERENCE:
                continue
            try:
                results = compare.results(kernel.run)
            except torch.OutOfMemoryError:
                raise
            except Exception as failure:
                self._drop(name, backend, device, failure)
                continue
            if not (error := compare.error(results)) <= 1:
                self._drop(name, backend, device, comparison.describe(error))

    def _race(
        self, name: str, device: torch.device, kernels: Kernels, form: Any
    ) -> dict[str, float]:
        """Warms the kernels up on arguments of this form, and times those that run."""
        args = synthetic.like(name, form, device)
        for backend, kernel in self._left(name, device, kernels).items():
            # These sizes may need a compilation of their own, which can fail.
            try:
                kernel.run(*args)
            except Exception as failure:
                if backend == REFERENCE or isinstance(failure, torch.OutOfMemoryError):
                    raise
                self._drop(name, backend, device, failure)
        return self._seconds(device, self._left(name, device, kernels), args)

    def _seconds(
        self, device: torch.device, kernels: Kernels, args: Sequence[Any]
    ) -> dict[str, float]:
        """Returns each kernel's best time over a few rounds. The minimum is the least noisy."""
        best, spent = dict.fromkeys(kernels, math.inf), 0.0
        for _ in range(_ROUNDS):
            for backend in best:
                seconds = self._timed(device, kernels[backend], args)
                best[backend], spent = min(best[backend], seconds), spent + seconds
            if spent > _SECONDS:
                break
        return best

    def _timed(self, device: torch.device, kernel: Kernel, args: Sequence[Any]) -> float:
        def work() -> None:
            for _ in range(_CALLS_A_ROUND):
                kernel.run(*args)

        if self._clock is None and device.type == "cuda":
            return _on_device_clock(device, work)
        clock = self._clock or time.perf_counter
        start = clock()
        work()
        return clock() - start

    def _drop(self, name: str, backend: str, device: torch.device, cause: Exception | str) -> None:
        if isinstance(cause, Exception):
            cause = textwrap.shorten(f"it raised {type(cause).__name__}: {cause}", 400)
        self.dropped[name, backend, device] = cause
        self._recent.clear()
        warnings.warn(
            f"fastdp dropped the {backend} kernel {name} on {device}, as {cause}. Another backend "
            "takes its place, which may be slower. `python -m fastdp check` tests every kernel.",
            RuntimeWarning,
            stacklevel=2,
        )
