"""Starts device code, or records what would be started."""

import contextlib
import functools
import importlib
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch

# What the threads of one program share.
_REGISTERS = 65_536


class Launch(NamedTuple):
    name: str
    programs: int
    args: tuple[Any, ...]
    options: dict[str, Any]


_recorded: ContextVar[list[Launch] | None] = ContextVar("recorded", default=None)


@contextlib.contextmanager
def recording() -> Iterator[list[Launch]]:
    """Collects launches instead of running them."""
    launches: list[Launch] = []
    token = _recorded.set(launches)
    try:
        yield launches
    finally:
        _recorded.reset(token)


@functools.cache
def device_function(name: str) -> Any:
    """`module.function` of the device package. This is where Triton gets imported."""
    module, function = name.split(".")
    return getattr(importlib.import_module(f"fastdp.kernels.triton.device.{module}"), function)


def launch(name: str, programs: int, device: torch.device, *args: Any, **options: Any) -> None:
    """Grids have one axis, the only one that goes past 65,535."""
    # Without a stated register limit, ptxas spills a few bytes to reach a higher occupancy.
    options["maxnreg"] = min(255, _REGISTERS // (32 * options.get("num_warps", 4)))
    if (launches := _recorded.get()) is not None:
        launches.append(Launch(name, programs, args, options))
        return
    with torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext():
        device_function(name)[(programs,)](*args, **options)


def cdiv(count: int, size: int) -> int:
    return -(-count // size)
