"""Launches Triton kernels, or collects the launches for the compile check without running them."""

import contextlib
import contextvars
import functools
import importlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

# The registers that the threads of one program share.
_REGISTERS = 65_536


class Launch(NamedTuple):
    name: str
    programs: int
    args: tuple[Any, ...]
    options: dict[str, Any]


_recorded: contextvars.ContextVar[list[Launch] | None]
_recorded = contextvars.ContextVar("recorded", default=None)
_assumed = contextvars.ContextVar("assumed", default=90)


@contextlib.contextmanager
def recording() -> Iterator[list[Launch]]:
    """Collects launches instead of running them."""
    launches: list[Launch] = []
    token = _recorded.set(launches)
    try:
        yield launches
    finally:
        _recorded.reset(token)


@contextlib.contextmanager
def assuming(architecture: int) -> Iterator[None]:
    """Picks launches for this architecture, instead of sm_90, for tensors that are not on a GPU."""
    token = _assumed.set(architecture)
    try:
        yield
    finally:
        _assumed.reset(token)


def architecture(device: torch.device) -> int:
    """The compute capability that launches are chosen for, such as 90."""
    if device.type != "cuda":
        return _assumed.get()
    major, minor = torch.cuda.get_device_capability(device)
    return 10 * major + minor


@functools.cache
def device_function(name: str) -> Any:
    """Returns the kernel named `module.function` in `device/`. This is where Triton is imported."""
    module, function = name.split(".")
    return getattr(importlib.import_module(f"fastdp.kernels.triton.device.{module}"), function)


def _start_with_scratch(
    start: Any, device: torch.device, args: tuple[Any, ...], options: dict[str, Any]
) -> None:
    """Launches with an allocator for TMA descriptors.

    Call it in a copied context, so that it does not replace the user's Triton allocator.
    """
    import triton

    triton.set_allocator(lambda size, *_: torch.empty(size, dtype=torch.int8, device=device))
    start(*args, **options)


def _start(
    name: str, programs: int, device: torch.device, args: tuple[Any, ...], options: dict[str, Any]
) -> None:
    start = device_function(name)[(programs,)]
    if options.get("TMA"):
        contextvars.copy_context().run(_start_with_scratch, start, device, args, options)
    else:
        start(*args, **options)


def launch(name: str, programs: int, device: torch.device, *args: Any, **options: Any) -> None:
    """Runs `programs` instances of kernel `name`, on the one grid axis that can exceed 65,535."""
    # Without a stated register limit, ptxas spills a few bytes to reach a higher occupancy.
    options["maxnreg"] = min(255, _REGISTERS // (32 * options.get("num_warps", 4)))
    if (launches := _recorded.get()) is not None:
        launches.append(Launch(name, programs, args, options))
        return
    if device.type == "cuda" and device.index != torch.cuda.current_device():
        with torch.cuda.device(device):
            _start(name, programs, device, args, options)
    else:
        _start(name, programs, device, args, options)


def cdiv(count: int, size: int) -> int:
    return -(-count // size)
