"""Checks and times the backends on the first call of each class of shapes."""

import math
import textwrap
import time
import warnings
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch

from fastdp.kernels.kernel import Kernel
from fastdp.ops import comparison, miniature, signatures, synthetic
from fastdp.ops.shape_classes import classify

REFERENCE = "torch"
# The most elements in a trial call. The smaller limits are for when memory runs out.
ELEMENT_LIMITS = (1 << 25, 1 << 21, 1 << 17)
_ROUNDS, _CALLS_A_ROUND, _SECONDS = 5, 3, 0.2

Kernels = dict[str, Kernel]


def _wait(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


class Tuner:
    """Remembers, for this process, which backend won each class and which kernels failed."""

    def __init__(self, clock: Callable[[], float] = time.perf_counter) -> None:
        self._clock = clock
        self._choices: dict[Hashable, list[tuple[tuple[int, ...], str]]] = {}
        # The reason for each kernel name, backend and device.
        self.dropped: dict[tuple[str, str, torch.device], str] = {}

    def run(
        self,
        name: str,
        device: torch.device,
        candidates: Sequence[tuple[str, Kernel]],
        args: Sequence[Any],
    ) -> tuple[str, Any]:
        """The chosen backend and its result. `candidates` ends with the reference."""
        kernels = {
            backend: kernel
            for backend, kernel in candidates
            if (name, backend, device) not in self.dropped and kernel.accepts(*args)
        }
        backend = self._choose(name, device, kernels, args) if len(kernels) > 1 else REFERENCE
        try:
            return backend, kernels[backend].run(*args)
        except Exception as error:
            # Other sizes of the class can need another compilation, which can fail in its turn.
            if backend == REFERENCE or isinstance(error, torch.OutOfMemoryError):
                raise
            self._drop(name, backend, device, error)
            if signatures.written(signatures.named(name, args)):
                # It may have added a part already, and that must not be added twice.
                raise
        return self.run(name, device, candidates, args)

    def _choose(
        self, name: str, device: torch.device, kernels: Kernels, args: Sequence[Any]
    ) -> str:
        shapes = classify(name, args)
        for sizes, backend in self._choices.get((device, shapes.fixed, *kernels), ()):
            if shapes.is_near(sizes):
                return backend
        if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            # A trial would wait for the device, and become part of the CUDA graph.
            return REFERENCE
        with torch.no_grad(), torch.autocast(device.type, enabled=False):
            backend = self._tune(name, device, kernels, args)
        key = (device, shapes.fixed, *self._left(name, device, kernels))
        self._choices.setdefault(key, []).append((shapes.sizes, backend))
        return backend

    def _left(self, name: str, device: torch.device, kernels: Kernels) -> Kernels:
        return {key: kernels[key] for key in kernels if (name, key, device) not in self.dropped}

    def _tune(self, name: str, device: torch.device, kernels: Kernels, args: Sequence[Any]) -> str:
        for limit in ELEMENT_LIMITS[:-1]:
            try:
                return self._trial(name, device, kernels, miniature.within(name, args, limit))
            except torch.OutOfMemoryError:
                continue
        return self._trial(name, device, kernels, miniature.within(name, args, ELEMENT_LIMITS[-1]))

    def _trial(self, name: str, device: torch.device, kernels: Kernels, form: Sequence[Any]) -> str:
        args = synthetic.like(name, form, device)
        self._check(name, device, self._left(name, device, kernels), args)
        kernels = self._left(name, device, kernels)
        if len(kernels) == 1 or torch.are_deterministic_algorithms_enabled():
            # Backends round differently, so a choice by timing would not repeat in another run.
            return next(iter(kernels))
        seconds = self._seconds(device, kernels, args)
        return min(seconds, key=seconds.__getitem__)

    def _check(
        self, name: str, device: torch.device, kernels: Kernels, args: Sequence[Any]
    ) -> None:
        compare = comparison.Comparison(name, args)
        for backend, kernel in kernels.items():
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

    def _seconds(
        self, device: torch.device, kernels: Kernels, args: Sequence[Any]
    ) -> dict[str, float]:
        """Wall time, since a step pays for launches too. The least of some rounds sheds noise."""
        # The other kernels were warmed up by their check.
        kernels[REFERENCE].run(*args)
        best = dict.fromkeys(kernels, math.inf)
        began = self._clock()
        for _ in range(_ROUNDS):
            for backend, kernel in kernels.items():
                _wait(device)
                start = self._clock()
                for _ in range(_CALLS_A_ROUND):
                    kernel.run(*args)
                _wait(device)
                best[backend] = min(best[backend], self._clock() - start)
            if self._clock() - began > _SECONDS:
                break
        return best

    def _drop(self, name: str, backend: str, device: torch.device, cause: Exception | str) -> None:
        if isinstance(cause, Exception):
            cause = textwrap.shorten(f"it raised {type(cause).__name__}: {cause}", 400)
        self.dropped[name, backend, device] = cause
        warnings.warn(
            f"fastdp dropped the {backend} kernel {name} on {device}, as {cause}. Another backend "
            "takes its place, which may be slower. `python -m fastdp check` tests every kernel.",
            RuntimeWarning,
            stacklevel=2,
        )
