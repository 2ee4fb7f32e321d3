"""Keeps torch from lowering the precision that the margins are calibrated for."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from fastdp.kernels.numerics import wide

_LIBRARIES = {"cpu": "mkldnn", "cuda": "cuda"}
_read, _write = torch._C._get_fp32_precision_getter, torch._C._set_fp32_precision_setter
# The switches belong to the process, and autograd has a thread for each GPU.
_switching = threading.RLock()


def widen(tensor: Tensor) -> Tensor:
    return tensor.to(wide(tensor.dtype))


def _is_lowered(library: str) -> bool:
    lowered = ("tf32", "bf16")
    return _read(library, "matmul") in lowered or _read(library, "conv") in lowered


@contextlib.contextmanager
def products_in(library: str, precision: str) -> Iterator[None]:
    """Turns a library's `fp32_precision` switches, and then back to just what they were.

    A switch that is not set reads as its parent, and writing that back would set it. So parents are
    turned first: a switch that then reads otherwise has a value of its own.
    """
    # The topmost switch also governs other libraries, so it is unset only for this one read.
    topmost = _read("generic", "all")
    _write("generic", "all", "none")
    parent = _read(library, "all")
    _write("generic", "all", topmost)
    with contextlib.ExitStack() as restore:
        restore.callback(_write, library, "all", parent)
        _write(library, "all", precision)
        for kind in "matmul", "conv":
            if (own := _read(library, kind)) != precision:
                restore.callback(_write, library, kind, own)
                _write(library, kind, precision)
        yield


@contextlib.contextmanager
def _exact_products(library: str) -> Iterator[None]:
    with (
        _switching,
        products_in(library, "ieee") if _is_lowered(library) else contextlib.nullcontext(),
    ):
        yield


def in_full_precision(run: Callable[..., Any]) -> Callable[..., Any]:
    """Runs a kernel without autocast, and without TF32 or bf16 inside its fp32 products."""

    @functools.wraps(run)
    def guarded(first: Tensor | list[Tensor], *rest: Any) -> Any:
        device_type = (first if isinstance(first, Tensor) else first[0]).device.type
        library = _LIBRARIES.get(device_type)
        # On a GPU the switches may look exact only because another thread has turned them.
        switches = library is not None and (device_type != "cpu" or _is_lowered(library))
        casting = torch.amp.is_autocast_available(device_type) and torch.is_autocast_enabled(
            device_type
        )
        if not switches and not casting:
            return run(first, *rest)
        with (
            torch.autocast(device_type, enabled=False) if casting else contextlib.nullcontext(),
            _exact_products(library) if library else contextlib.nullcontext(),
        ):
            return run(first, *rest)

    return guarded
