"""Reports versions, each kernel's backends on each device, and what is missing."""

import importlib.metadata
import platform

import torch

import fastdp
from fastdp._cli.messages import wrapped
from fastdp._text import table
from fastdp.errors import FastDPError
from fastdp.ops import backends

_DEVICES = ("cpu", "cuda")
_NO_GPU = "torch sees no CUDA device"


def _triton_version() -> str:
    try:
        return importlib.metadata.version("triton")
    except importlib.metadata.PackageNotFoundError:
        return "not installed"


def _gpus() -> str:
    if not torch.cuda.is_available():
        return f"none: {_NO_GPU}" if torch.version.cuda else "none: this torch has no CUDA"
    gpus = map(torch.cuda.get_device_properties, range(torch.cuda.device_count()))
    return ", ".join(dict.fromkeys(f"{gpu.name} (sm_{gpu.major}{gpu.minor})" for gpu in gpus))


def _order(kernel: str, device_type: str) -> str:
    native, request = backends.package("native"), backends.requested()
    # Built kernels that lack only a GPU are listed as they would run on one.
    waiting = device_type == "cuda" and not torch.cuda.is_available() and native.has_cuda()
    try:
        asked = "torch" if waiting and request == "native" else request
        order = [backend for backend, _ in backends.candidates(kernel, device_type, asked)]
    except FastDPError:
        return "refused"
    if waiting and request in ("auto", "native"):
        order.insert(0, "native")
    if device_type == "cuda" and kernel not in native.CUDA_KERNELS:
        order = [backend for backend in order if backend != "native"]
    return ", ".join(order)


def report() -> str:
    cuda = f", built for CUDA {torch.version.cuda}" if torch.version.cuda else ""
    facts = {
        "fastdp": fastdp.__version__,
        "python": f"{platform.python_version()} on {platform.system()} {platform.machine()}",
        "torch": f"{torch.__version__}{cuda}",
        "triton": _triton_version(),
        "native": backends.package("native").describe(),
        "gpu": _gpus(),
        "backend": f"{backends.requested()} (FASTDP_BACKEND)",
    }
    lines = [wrapped(f"{name:<9}{fact}", " " * 9) for name, fact in facts.items()]
    heading = "cuda" if torch.cuda.is_available() else "cuda (if there were one)"
    kernels = backends.package("torch").KERNELS
    rows = [(kernel, _order(kernel, "cpu"), _order(kernel, "cuda")) for kernel in kernels]
    lines += ["", table([("kernel", "cpu", heading), *rows], "<")]
    lines += ["", "The first backend that accepts a call's shapes and dtypes runs it."]
    if backends.requested() == "auto":
        lines.append(
            "On cuda, those that accept it are checked and timed, and the fastest runs it."
        )
    missing = [
        wrapped(f"  {backend} on {device_type}: {reason}", "    ")
        for device_type in _DEVICES
        for backend in backends.BACKENDS
        if (reason := backends.package(backend).why_missing(device_type))
    ]
    return "\n".join([*lines, "", "Missing:", *missing] if missing else lines)
