"""Finds out which of the C++ kernels that multiply matrices lose to PyTorch on this CPU.

They compete with its BLAS, whose lead depends on the CPU and the vendor. Each is timed once, on
random data of one typical size, when it first meets a call that is more than overhead.
"""

import functools
import math
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fastdp.kernels.geometry import ConvGeometry
from fastdp.kernels.kernel import SMALL_WORK, Kernel
from fastdp.ops._tuning import synthetic

# PyTorch must take less than this share of the time, so that noise rarely changes the choice.
_MARGIN, _ROUNDS = 0.9, 5


def _meta(*shape: int) -> Tensor:
    return torch.empty(shape, dtype=torch.float32, device="meta")


def _conv(samples: int, channels: int, side: int) -> tuple[Any, ...]:
    image = _meta(samples, channels, side, side)
    return image, image, ConvGeometry((3, 3), (1, 1), (1, 1), (1, 1), 1)


# The arguments that each is timed on. They are small beside a model that makes such calls.
_TRIALS: dict[str, Callable[[], tuple[Any, ...]]] = {
    "linear_ghost_norms": lambda: (_meta(4, 64, 256), _meta(4, 64, 512)),
    "linear_clipped_sum": lambda: (_meta(4, 64, 512), _meta(4, 64, 768), _meta(4), None),
    "conv_sample_grads": lambda: _conv(4, 32, 12),
    "conv_clipped_sum": lambda: (*_conv(8, 96, 6), _meta(8), None),
}
RACED = frozenset(_TRIALS)


def _work(name: str, x: Tensor, g: Tensor, *rest: Any) -> int:
    """The multiply-adds of a call."""
    if name == "linear_ghost_norms":
        return (x.numel() + g.numel()) * x.shape[1] // 2
    if name == "linear_clipped_sum":
        return g.numel() * x.shape[2]
    return g.numel() * x.shape[1] * rest[0].taps // rest[0].groups


@functools.cache
def _is_slower(name: str, own: Kernel, reference: Kernel, threads: int) -> bool:
    args = synthetic.like(name, _TRIALS[name](), torch.device("cpu"))
    best = {own: math.inf, reference: math.inf}
    with torch.no_grad():
        for kernel in [own, reference] * _ROUNDS:
            start = time.perf_counter()
            kernel.run(*args)
            best[kernel] = min(best[kernel], time.perf_counter() - start)
    return best[reference] < _MARGIN * best[own]


def loses(name: str, own: Kernel, reference: Kernel, args: Sequence[Any]) -> bool:
    """Whether a call of one of `RACED`, which `own` accepts, should go to the reference."""
    # A choice by timing might not repeat in another process, and the two round differently.
    if _work(name, *args) <= SMALL_WORK or torch.are_deterministic_algorithms_enabled():
        return False
    return _is_slower(name, own, reference, torch.get_num_threads())
