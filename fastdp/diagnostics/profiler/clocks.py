"""Time and peak memory, as a device tells them."""

import importlib.util
import sys
import time
from typing import Any

import torch


class HostClock:
    """The wall clock. It is stopped while the profiler does its own work."""

    memory_scope = "resident in the process, since it started"

    def __init__(self) -> None:
        self.stop: Any = time.perf_counter
        self.resume: Any = time.perf_counter

    def is_known(self, stamp: Any, wait: bool) -> bool:
        return True

    def seconds(self, start: Any, stop: Any) -> float:
        return stop - start

    def reset_peak(self) -> None:
        """Does nothing: a process has one peak for all its life, and torch counts none."""

    def peak_bytes(self) -> int | None:
        if importlib.util.find_spec("resource") is None:
            return None
        import resource

        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        return peak if sys.platform == "darwin" else peak * 1024


class CudaClock:
    """Times by events on the current stream, so the host never waits inside a step."""

    memory_scope = "allocated on the device, after warm-up"

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._last = self.stop()

    def stop(self) -> Any:
        self._last = torch.cuda.Event(enable_timing=True)
        self._last.record(torch.cuda.current_stream(self._device))
        return self._last

    def resume(self) -> Any:
        return self._last

    def is_known(self, stamp: Any, wait: bool) -> bool:
        if wait:
            torch.cuda.synchronize(self._device)
        return stamp.query()

    def seconds(self, start: Any, stop: Any) -> float:
        # A loop may use several streams, and only the last event of a step has been asked.
        start.synchronize()
        stop.synchronize()
        return start.elapsed_time(stop) / 1e3

    def reset_peak(self) -> None:
        torch.cuda.reset_peak_memory_stats(self._device)

    def peak_bytes(self) -> int | None:
        return torch.cuda.max_memory_allocated(self._device)


Clock = HostClock | CudaClock


def clock_for(device: torch.device) -> Clock:
    return CudaClock(device) if device.type == "cuda" else HostClock()
