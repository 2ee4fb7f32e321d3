"""Keeps torch from lowering the precision that the margins are calibrated for."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fastdp.kernels.numerics import wide

_backends: Any = torch.backends
_FP32_SETTINGS = {
    "cpu": (_backends.mkldnn.matmul, _backends.mkldnn.conv),
    "cuda": (_backends.cuda.matmul, _backends.cudnn.conv),
}


def widen(tensor: Tensor) -> Tensor:
    return tensor.to(wide(tensor.dtype))


def in_full_precision(run: Callable[..., Any]) -> Callable[..., Any]:
    """Runs a kernel without autocast, and without TF32 or bf16 inside its fp32 products."""

    @functools.wraps(run)
    def guarded(first: Tensor | list[Tensor], *rest: Any) -> Any:
        device_type = (first if isinstance(first, Tensor) else first[0]).device.type
        lowered = [
            setting
            for setting in _FP32_SETTINGS.get(device_type, ())
            if setting.fp32_precision in ("tf32", "bf16")
        ]
        casting = torch.amp.is_autocast_available(device_type) and torch.is_autocast_enabled(
            device_type
        )
        if not lowered and not casting:
            return run(first, *rest)
        with torch.autocast(device_type, enabled=False), contextlib.ExitStack() as restore:
            for setting in lowered:
                restore.callback(setattr, setting, "fp32_precision", setting.fp32_precision)
                setting.fp32_precision = "ieee"
            return run(first, *rest)

    return guarded
