"""A simulated CUDA device, for a CUDA build of torch on a machine without a GPU.

Its tensors are plain tensors whose device is `cuda:N` and whose memory is the host's. So CUDA's
autocast rules, its own composites and its autograd thread for each device all apply.

    memory      the two views of one allocation
    operators   runs each op on the CPU, and refuses what CUDA refuses
    runtime     `torch.cuda` without a driver: devices, streams, events, generators
    kernels     runs fastdp's C++ and Triton kernels on the host

`pytest --simulate-cuda` installs it. It cannot be taken out again, so it needs a process of its
own.
"""

import importlib
import sys

import torch

# It uses private parts of torch, and one C++ table of virtual methods.
KNOWN_VERSIONS = ("2.11", "2.14")


def why_missing():
    """Why the device cannot be simulated here, or None if it can."""
    version = ".".join(torch.__version__.split(".")[:2])
    if version not in KNOWN_VERSIONS:
        known = " and ".join(KNOWN_VERSIONS)
        return f"the simulated device knows the insides of torch {known}, not of {version}"
    if sys.platform != "linux" or torch.version.cuda is None:
        return "the simulated device needs a CUDA build of torch for Linux"
    if torch.cuda.is_available():
        return "there is a real CUDA device"
    return None


def install():
    """Call it once, before any backward pass has started autograd's threads."""
    from tests.cuda.simulation import kernels, operators, runtime

    # First, since importing it would ask a CUDA that is available for its driver.
    importlib.import_module("torch._dynamo")
    runtime.install()
    kernels.install()
    operators.install()
