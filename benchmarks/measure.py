"""Timing, peak memory and a record of the machine, shared by the benchmarks."""

import importlib.metadata
import os
import platform
import random
import statistics
import time
from collections.abc import Callable
from pathlib import Path

import torch


def _synchronize(device: str) -> None:
    if device.startswith("cuda"):
        torch.cuda.synchronize(device)


def interleaved_medians(
    functions: dict[str, Callable[[], object]],
    device: str,
    repeats: int,
    before: Callable[[], object] | None = None,
    warm_up: int = 2,
    clock: Callable[[], float] = time.perf_counter,
) -> dict[str, float]:
    """Median seconds of each function. They take turns, so that drift affects all alike.

    The order is shuffled each round, since what ran last decides what is in the caches. `before`
    runs untimed ahead of every call.
    """
    times: dict[str, list[float]] = {name: [] for name in functions}
    shuffler = random.Random(0)
    for _ in range(warm_up + repeats):
        for name in shuffler.sample(list(functions), len(functions)):
            if before is not None:
                before()
            _synchronize(device)
            start = clock()
            functions[name]()
            _synchronize(device)
            times[name].append(clock() - start)
    return {name: statistics.median(seconds[warm_up:]) for name, seconds in times.items()}


def host_and_device_seconds(function: Callable[[], object], device: str) -> tuple[float, float]:
    """How long Python takes to issue one call to an idle device, and the device to finish it.

    The device's time lies between two events, so it includes any wait for the host. A CPU is its
    own device.
    """
    if not device.startswith("cuda"):
        began = time.perf_counter()
        function()
        seconds = time.perf_counter() - began
        return seconds, seconds
    stream = torch.cuda.current_stream(device)
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    torch.cuda.synchronize(device)
    start.record(stream)
    began = time.perf_counter()
    function()
    host = time.perf_counter() - began
    end.record(stream)
    end.synchronize()
    return host, start.elapsed_time(end) / 1e3


def peak_bytes(function: Callable[[], object], device: str) -> int:
    """The most that torch's allocator held at once, of what `function` allocated."""
    if device.startswith("cuda"):
        torch.cuda.reset_peak_memory_stats(device)
        already = torch.cuda.memory_allocated(device)
        function()
        return torch.cuda.max_memory_allocated(device) - already
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # The profiler would log its start and stop.
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        function()
    assert profile.kineto_results is not None
    events = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    held = peak = 0
    for event in sorted(events, key=lambda event: event.start_ns()):
        held += event.nbytes()
        peak = max(peak, held)
    return peak


def _processor() -> str:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return next(names, platform.processor() or platform.machine())


def environment(device: str) -> dict[str, str]:
    on_gpu = device.startswith("cuda")
    found = {
        "device": torch.cuda.get_device_name(device) if on_gpu else _processor(),
        "threads": str(torch.get_num_threads()),
        "python": platform.python_version(),
    }
    for package in ("torch", "triton", "opacus", "transformers"):
        try:
            found[package] = importlib.metadata.version(package)
        except importlib.metadata.PackageNotFoundError:
            found[package] = "not installed"
    return found
