"""Loads the compiled module, or finds out why it cannot be used."""

import functools
import importlib
import json
import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

# Loaded first, so that the module binds to torch's OpenMP runtime and shares its threads.
import torch

from fastdp.kernels.native import digests

_REINSTALL = "reinstall fastdp from its source (in a checkout: pip install -e .)"


def _read_record() -> dict[str, Any]:
    try:
        return json.loads(Path(__file__).with_name("_build.json").read_text())
    except FileNotFoundError:
        return {"cpu": "this copy was never installed", "cuda": None, "architectures": []}


def _load() -> tuple[Any, str | None]:
    if _record["cpu"]:
        return None, f"the extension was not built, as {_record['cpu']}; {_REINSTALL}"
    try:
        module = importlib.import_module("fastdp.kernels.native._C")
    except ImportError as error:
        return None, f"the extension does not load ({error}); {_REINSTALL}"
    same_sources = digests.source_digest() in (None, module.SOURCE_DIGEST)
    if not same_sources or digests.interface_digest() != module.INTERFACE_DIGEST:
        return None, f"the extension is stale, built from other sources; {_REINSTALL}"
    module.limit_isa(os.environ.get("FASTDP_CPU_ISA") or "avx512")
    return module, None


_record = _read_record()
_module, _failure = _load()
if TYPE_CHECKING:
    from fastdp.kernels.native import _C as compiled
else:
    compiled = _module


@functools.cache
def _why_no_cuda() -> str | None:
    if _record["cuda"]:
        return f"the CUDA kernels were not built, as {_record['cuda']}"
    if torch.version.cuda is None or not torch.cuda.is_available():
        return "torch sees no CUDA device"
    # The toolkit that built the kernels may be newer than the driver, or miss this architecture.
    # An op has made its tensors' device current, so this makes no context on another.
    reason = compiled.why_cuda_unusable(torch.cuda.current_device())
    return reason and f"the CUDA kernels cannot run on this device: {reason}"


def why_missing(device_type: str) -> str | None:
    """Why this backend cannot run on such a device, or None if it can."""
    if device_type not in ("cpu", "cuda"):
        return f"there are no native kernels for {device_type}"
    return _failure or (_why_no_cuda() if device_type == "cuda" else None)


def has_cuda() -> bool:
    """Whether the CUDA kernels were built, with or without a GPU to run them."""
    return not (_failure or _record["cuda"])


def describe() -> str:
    """Returns one line on the instruction set, the threads, the caches and the CUDA targets."""
    if _failure:
        return "not available"
    threads = f"OpenMP (threads: {torch.get_num_threads()})" if compiled.OPENMP else "one thread"
    architectures = " ".join(f"sm_{name}" for name in _record["architectures"])
    cuda = f"CUDA for {architectures} and PTX" if architectures else "no CUDA"
    caches = " and ".join(str(size >> 10) for size in compiled.caches())
    return f"C++ with {compiled.isa()} vectors, caches of {caches} KiB, {threads}; {cuda}"
