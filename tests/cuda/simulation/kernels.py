"""Runs fastdp's compiled kernels on the host memory behind CUDA tensors."""

import importlib.util

import torch
from torch.utils._python_dispatch import _disable_current_modes

from fastdp.kernels import native, triton
from fastdp.kernels.native import arguments
from fastdp.ops import backends
from tests.cuda.simulation import memory, runtime

# No size or index is this large, and every address is.
_ADDRESSES = range(1 << 40, 1 << 48)


def _install_native():
    """The C++ kernels stand in for the CUDA ones, on the calls that those accept."""
    why_missing, target = native.why_missing, arguments.target

    def on_the_cpu(tensor):
        if tensor.is_cuda:
            runtime.count_launch()
        return target(torch.empty(0, device="cpu"))

    native.why_missing = lambda kind: why_missing("cpu" if kind == "cuda" else kind)
    arguments.target = on_the_cpu


def _for_the_interpreter(value, on_cuda):
    if isinstance(value, tuple):
        items = [_for_the_interpreter(item, on_cuda) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else tuple(items)
    if not isinstance(value, torch.Tensor):
        return value
    if value.is_cuda != on_cuda or (on_cuda and value.device != runtime.indexed(None)):
        raise ValueError("Pointer argument cannot be accessed from the current device")
    host = memory.on_host(value)
    if on_cuda and host.dtype == torch.int64:
        for entry in set(host.flatten().tolist()):
            if entry in _ADDRESSES and not memory.is_allocated(entry, value.device):
                raise AssertionError("a table holds an address that is freed, or lies elsewhere")
    return host


def _install_triton():
    """The interpreter is too slow to be tuned, so it takes FASTDP_BACKEND=triton."""
    from triton.runtime.interpreter import GridExecutor

    why_missing, execute = triton.why_missing, GridExecutor.__call__

    def why_not_interpreted(kind):
        if kind == "cuda" and backends.requested() != "triton":
            return "on the simulated device it takes FASTDP_BACKEND=triton"
        return why_missing("cpu" if kind == "cuda" else kind)

    def in_place(executor, *args, **kwargs):
        """It would work on copies, and miss what a kernel writes through a table's addresses."""
        on_cuda = any(getattr(arg, "is_cuda", False) for arg in args)
        runtime.count_launch()
        with _disable_current_modes():
            options = {name: _for_the_interpreter(one, on_cuda) for name, one in kwargs.items()}
            return execute(executor, *_for_the_interpreter(args, on_cuda), **options)

    triton.why_missing, GridExecutor.__call__ = why_not_interpreted, in_place


def install():
    _install_native()
    if importlib.util.find_spec("triton"):
        _install_triton()
