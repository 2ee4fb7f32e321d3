"""Triton kernels (see docs/triton-kernels.md). Triton itself is imported on first use."""

from typing import Any

import torch
from torch import Tensor

from fastdp.kernels.kernel import Kernel
from fastdp.kernels.triton import conv, embedding, kept, linear, noise, normalization

_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
# Offsets are 64-bit, but positions along one axis are 32-bit.
_LONGEST_AXIS = 1 << 30


def _supported(*args: Any) -> bool:
    tensors = [x for arg in args for x in (arg if isinstance(arg, list) else [arg])]
    return all(
        (x.dtype in _DTYPES or not x.is_floating_point())
        and max(x.shape, default=0) < _LONGEST_AXIS
        for x in tensors
        if isinstance(x, Tensor)
    )


def _one_dtype(a: Tensor, g: Tensor, *rest: Any) -> bool:
    rows_fit = g.dim() == 3 or g.shape[2:].numel() < _LONGEST_AXIS
    return a.dtype == g.dtype and rows_fit and _supported(a, g, *rest)


_FACTORED = (
    linear.linear_ghost_norms,
    linear.linear_stream_norms,
    linear.linear_sample_grads,
    linear.linear_clipped_sum,
    conv.conv_ghost_norms,
    conv.conv_sample_grads,
    conv.conv_clipped_sum,
)
_OTHERS = (
    embedding.embedding_norms,
    embedding.embedding_clipped_sum,
    normalization.row_norm_backward,
    normalization.group_norm_backward,
    kept.kept_norms,
    kept.kept_clipped_sums,
    noise.add_noise,
)

KERNELS: dict[str, Kernel] = {
    **{run.__name__: Kernel(run, _one_dtype) for run in _FACTORED},
    **{run.__name__: Kernel(run, _supported) for run in _OTHERS},
}


def why_missing(device_type: str) -> str | None:
    """Why this backend cannot run on such a device, or None if it can."""
    try:
        import triton
    except ImportError as error:
        return f"Triton cannot be imported ({error})"
    if device_type == "cuda" or (device_type == "cpu" and triton.knobs.runtime.interpret):
        return None
    return "Triton needs a CUDA device, or TRITON_INTERPRET=1 for a CPU"
