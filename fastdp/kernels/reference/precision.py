"""Keeps torch from lowering the precision that the bound relies on."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from fastdp._torch_compat.runtime import read_fp32_precision, write_fp32_precision
from fastdp.kernels.numerics import wide

_LIBRARIES = {"cpu": "mkldnn", "cuda": "cuda"}
# The switches belong to the process, and autograd has a thread for each GPU.
_switching = threading.RLock()


def widen(tensor: Tensor) -> Tensor:
    return tensor.to(wide(tensor.dtype))


def _is_lowered(library: str) -> bool:
    lowered = ("tf32", "bf16")
    return (
        read_fp32_precision(library, "matmul") in lowered
        or read_fp32_precision(library, "conv") in lowered
    )


@contextlib.contextmanager
def products_in(library: str, precision: str) -> Iterator[None]:
    """Sets a library's `fp32_precision` switches for the block, and then restores them exactly.

    An unset switch reads as its parent's value, and writing that back would leave it set. So the
    parent is changed first: a switch that does not follow it has a value of its own to restore.
    """
    # The topmost switch also governs other libraries, so it is unset only for this one read.
    topmost = read_fp32_precision("generic", "all")
    write_fp32_precision("generic", "all", "none")
    parent = read_fp32_precision(library, "all")
    write_fp32_precision("generic", "all", topmost)
    with contextlib.ExitStack() as restore:
        restore.callback(write_fp32_precision, library, "all", parent)
        write_fp32_precision(library, "all", precision)
        for kind in "matmul", "conv":
            if (own := read_fp32_precision(library, kind)) != precision:
                restore.callback(write_fp32_precision, library, kind, own)
                write_fp32_precision(library, kind, precision)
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
