"""Chooses the backend that runs a kernel."""

import contextlib
import functools
import importlib
import os
from collections.abc import Iterator
from types import ModuleType
from typing import Any

import torch

from fastdp.errors import FastDPError
from fastdp.kernels.kernel import Kernel
from fastdp.ops._tuning import cpu_race
from fastdp.ops._tuning.tuner import Tuner

_PACKAGES = {"native": "native", "triton": "triton", "torch": "reference"}
# On a CPU, Triton only has its interpreter, which must be asked for with FASTDP_BACKEND=triton.
_PREFERENCE = {"cpu": ("native", "torch"), "cuda": ("native", "triton", "torch")}
BACKENDS = tuple(_PACKAGES)
# The tuner chooses on these devices. On others, the first backend that accepts a call runs it.
TUNED_DEVICES = ("cuda",)

tuner = Tuner()
# The backend that last ran each kernel, for reports and for tests that must not see a fallback.
last_used: dict[str, str] = {}
_request: str | None = None


def package(backend: str) -> ModuleType:
    """Returns a backend's package. It is imported on first use, since Triton is slow to load."""
    return importlib.import_module(f"fastdp.kernels.{_PACKAGES[backend]}")


def requested() -> str:
    return _request or os.environ.get("FASTDP_BACKEND") or "auto"


@contextlib.contextmanager
def one_request() -> Iterator[None]:
    """Reads FASTDP_BACKEND once for the block: the environment is slow to look in."""
    global _request
    try:
        _request = requested()
        yield
    finally:
        _request = None


@functools.cache
def candidates(name: str, device_type: str, request: str) -> tuple[tuple[str, Kernel], ...]:
    """Returns the backends that have kernel `name` for this type of device, preferred first.

    The last is the reference, which accepts every call.
    """
    if request == "auto":
        preferred = _PREFERENCE.get(device_type, ("torch",))
        order = [backend for backend in preferred if not package(backend).why_missing(device_type)]
    elif request not in _PACKAGES:
        raise ValueError(f"FASTDP_BACKEND must be auto, {', '.join(_PACKAGES)}; got {request!r}")
    elif reason := package(request).why_missing(device_type):
        raise FastDPError(
            f"FASTDP_BACKEND={request} cannot run on {device_type}: {reason}. "
            "Unset FASTDP_BACKEND to use what is available."
        )
    else:
        order = list(dict.fromkeys([request, "torch"]))
    tables = [(backend, package(backend).KERNELS) for backend in order]
    return tuple((backend, kernels[name]) for backend, kernels in tables if name in kernels)


def run(name: str, device: torch.device, *args: Any) -> Any:
    """Runs kernel `name` on checked arguments."""
    device_type, request = device.type, requested()
    options = candidates(name, device_type, request)
    if device_type in TUNED_DEVICES and request == "auto":
        last_used[name], result = tuner.run(name, device, options, args)
        return result
    is_raced = request == "auto" and name in cpu_race.RACED
    for backend, kernel in options:
        if not kernel.accepts(*args):
            continue
        if is_raced and backend == "native" and cpu_race.loses(name, kernel, options[-1][1], args):
            continue
        last_used[name] = backend
        return kernel.run(*args)
    raise AssertionError("the reference accepts every checked argument")
