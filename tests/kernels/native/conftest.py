"""Runs each test on every instruction set of this CPU, and on CUDA where there is a device.

test_sanitized.py runs the same tests again in a process that names a build of its own in
FASTDP_TEST_MODULE. There the CUDA kernels run on the host, as the target "emulated".
"""

import ctypes
import importlib.util
import os

import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only

from fastdp.kernels import native as backend
from fastdp.kernels.native import arguments, conv, extension, kept, linear, noise, normalization

SANITIZED = os.environ.get("FASTDP_TEST_MODULE")
ISAS = ["baseline", "avx2", "avx512"]
if SANITIZED:
    TARGETS = [*ISAS, "emulated"]
    spec = importlib.util.spec_from_file_location("_C", SANITIZED)
    compiled = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(compiled)
    for wrappers in (conv, extension, kept, linear, noise, normalization):
        wrappers.compiled = compiled
else:
    TARGETS = [*ISAS, "cuda"] if torch.cuda.is_available() else ISAS


class PoisonedResults(TorchFunctionMode):
    """Fills what the wrappers allocate with NaN, to show any element that a kernel leaves out."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        allocates = function in (torch.Tensor.new_empty, torch.empty_like)
        return result.fill_(torch.nan) if allocates else result


class Native:
    """Has each of KERNELS as a method, with no fallback."""

    def __init__(self, target):
        self.is_gpu = target in ("cuda", "emulated")
        self.device = "cuda" if target == "cuda" else "cpu"

    def accepts(self, name, *args):
        if self.is_gpu:
            args = tree_map_only(torch.Tensor, lambda tensor: tensor.to("meta"), args)
        return backend.KERNELS[name].accepts(*args)

    def __getattr__(self, name):
        def run(*args):
            assert self.accepts(name, *args)
            with PoisonedResults():
                return backend.KERNELS[name].run(*args)

        return run

    def randn(self, *shape, dtype=torch.float32):
        return torch.randn(shape).to(self.device, dtype)

    def tensor(self, values, dtype=torch.float32):
        return torch.tensor(values, dtype=dtype, device=self.device)

    @staticmethod
    def with_gaps(tensor):
        """The same values, with NaN between them along every axis."""
        spread = tensor.new_full([2 * size for size in tensor.shape], torch.nan)
        return spread[(slice(1, None, 2),) * tensor.dim()].copy_(tensor)

    @staticmethod
    def check(result, truth, scale=None, roundings=8):
        """Within a few fp32 roundings of `scale`, the sum of the sizes of the terms."""
        assert result.shape == truth.shape
        allowed = roundings * 2.0**-24 * (truth.abs() if scale is None else scale)
        if result.dtype != torch.float32:
            info = torch.finfo(result.dtype)
            allowed = allowed + info.eps / 2 * truth.abs().clamp(min=info.tiny)
        error = (result.double() - truth).abs()
        assert (error <= allowed).all(), f"{(error / allowed).nan_to_num(0).max():.3g}× too far"

    @staticmethod
    def check_repeats(run):
        """The same bits each time, on any number of threads."""
        before, results = torch.get_num_threads(), []
        try:
            for threads in (1, 2, 3):
                torch.set_num_threads(threads)
                results.append(tree_leaves(run()))
        finally:
            torch.set_num_threads(before)
        for other in results[1:]:
            assert all(map(torch.equal, results[0], other))


def _use(target, monkeypatch):
    tester = Native(target)
    if not SANITIZED:
        assert backend.why_missing(tester.device) is None
    if target == "emulated":
        monkeypatch.setattr(arguments, "target", lambda tensor: (0, 0, 0))
    before = extension.compiled.isa()
    try:
        if target in ISAS:
            extension.compiled.limit_isa(target)
            if extension.compiled.isa() != target:
                pytest.skip(f"this CPU has no {target}")
        yield tester
    finally:
        extension.compiled.limit_isa(before)


@pytest.fixture(params=TARGETS)
def native(request, monkeypatch):
    yield from _use(request.param, monkeypatch)


@pytest.fixture(params=ISAS)
def native_cpu(request, monkeypatch):
    yield from _use(request.param, monkeypatch)


@pytest.fixture(params=["emulated"])
def emulated(request, monkeypatch):
    yield from _use(request.param, monkeypatch)


@pytest.fixture
def shim():
    """Reads one of the variables of shim/fibers.cpp."""
    return lambda name, kind=ctypes.c_int: kind.in_dll(ctypes.CDLL(SANITIZED), f"shim_{name}").value


@pytest.fixture(params=[torch.float32, torch.bfloat16, torch.float16], ids=["fp32", "bf16", "fp16"])
def dtype(request):
    return request.param


@pytest.fixture(params=[torch.nan, torch.inf], ids=["nan", "inf"])
def non_finite(request):
    return request.param


collect_ignore = ["test_sanitized.py", "test_box_muller.py"] if SANITIZED else ["test_launches.py"]
