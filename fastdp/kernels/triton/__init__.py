"""Triton kernels (see docs/triton-kernels.md). Triton itself is imported on first use."""

import functools
import os
import re
import shutil
from collections.abc import Callable
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from fastdp.kernels import layer_by_layer
from fastdp.kernels.geometry import ConvGeometry
from fastdp.kernels.kernel import Kernel
from fastdp.kernels.triton import (
    conv,
    embedding,
    formed,
    grouped,
    kept,
    linear,
    noise,
    normalization,
    patches,
    segments,
)
from fastdp.kernels.triton.configs import LONGEST_AXIS, has_large_tiles, packs_samples
from fastdp.kernels.triton.launch import architecture

_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
# The Triton of the oldest supported torch. It is checked here, as fastdp does not depend on it.
_OLDEST_TRITON = (3, 6)
_form_of = attrgetter("dtype", "shape")


def _supported(*args: Any) -> bool:
    tensors = [arg for arg in args if isinstance(arg, Tensor)]
    for arg in args:
        if isinstance(arg, list | tuple) and arg and isinstance(arg[0], Tensor):
            tensors += arg
    return all(
        (dtype in _DTYPES or not dtype.is_floating_point) and max(shape, default=0) < LONGEST_AXIS
        for dtype, shape in set(map(_form_of, tensors))
    )


def _factored(a: Tensor, g: Tensor, *rest: Any) -> bool:
    fits = True
    if rest and isinstance(rest[0], ConvGeometry):
        # A convolution's rows and columns each span several axes.
        fits = max(g.shape[2:].numel(), a.shape[1] * rest[0].taps) < LONGEST_AXIS
    return a.dtype == g.dtype and fits and _supported(a, g, *rest)


_FACTORED = (
    linear.linear_ghost_norms,
    linear.linear_stream_norms,
    linear.linear_sample_grads,
    linear.linear_clipped_sum,
    conv.conv_ghost_norms,
    conv.conv_sample_grads,
    conv.conv_clipped_sum,
    formed.linear_formed,
    formed.conv_formed,
)
_OTHERS = (
    embedding.embedding_rows,
    embedding.embedding_norms,
    embedding.embedding_clipped_sum,
    embedding.tied_add_lookups,
    normalization.row_norm_backward,
    normalization.group_norm_backward,
    kept.kept_norms,
    kept.kept_clipped_sums,
    kept.clip_factors,
    noise.add_noise,
)

KERNELS: dict[str, Kernel] = {
    **{run.__name__: Kernel(run, _factored) for run in _FACTORED},
    **{run.__name__: Kernel(run, _supported) for run in _OTHERS},
    **{
        run.__name__: Kernel(run, lambda *args: _factored(*args) and segments.fits(*args[:2]))
        for run in (segments.segment_norms, segments.segment_products, formed.segment_formed)
    },
    "conv_rows": Kernel(
        patches.conv_rows, lambda *args: _factored(*args) and patches.accepts_rows(*args)
    ),
    "conv_kept_grads": Kernel(
        patches.conv_kept_grads, lambda *args: _factored(*args) and patches.accepts_kept(*args)
    ),
}


def _for_lists(together: Callable[..., Any], apart: Kernel) -> Kernel:
    """Builds a kernel for lists of layers: `together` for 16-bit layers, `apart` for others.

    Its variants, for the tuner, are `together` with other tiles, and `apart` for short T.
    """

    def fit(activations: list[Tensor], output_grads: list[Tensor], *rest: Any) -> bool:
        return all(map(grouped.fits, activations, output_grads))

    def has_other_tiles(*args: Any) -> bool:
        return fit(*args) and has_large_tiles(architecture(args[0][0].device))

    def is_short(*args: Any) -> bool:
        return fit(*args) and all(packs_samples(len(a), a.shape[1], half=True) for a in args[0])

    variants = (
        ("with other tiles", Kernel(functools.partial(together, other=True), has_other_tiles)),
        ("layer by layer", Kernel(apart.run, is_short)),
    )
    return Kernel(
        lambda *args: (together if fit(*args) else apart.run)(*args), apart.accepts, variants
    )


KERNELS["grouped_ghost_norms"] = _for_lists(
    grouped.grouped_ghost_norms, layer_by_layer.ghost_norms(KERNELS["linear_ghost_norms"])
)
KERNELS["grouped_clipped_sums"] = _for_lists(
    grouped.grouped_clipped_sums, layer_by_layer.clipped_sums(KERNELS["linear_clipped_sum"])
)
KERNELS["grouped_formed"] = _for_lists(
    formed.grouped_formed, layer_by_layer.formed(KERNELS["linear_formed"])
)._replace(variants=())


def _why_not_compiled() -> str | None:
    if torch.version.hip:
        return "the Triton kernels are written for NVIDIA GPUs"
    if not (os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")):
        return "Triton needs a C compiler to build its launcher: install gcc, or set CC"
    devices = range(torch.cuda.device_count() if torch.cuda.is_available() else 0)
    if any(torch.cuda.get_device_capability(device) < (8, 0) for device in devices):
        return "the Triton kernels need compute capability 8.0 or later on every visible GPU"
    return None


def why_missing(device_type: str) -> str | None:
    """Why this backend cannot run on such a device, or None if it can."""
    try:
        import triton
    except ImportError as error:
        return f"Triton cannot be imported ({error})"
    if tuple(map(int, re.findall(r"\d+", triton.__version__)[:2])) < _OLDEST_TRITON:
        needed = ".".join(map(str, _OLDEST_TRITON))
        return f"the kernels need Triton {needed} or later, but {triton.__version__} is installed"
    interpreted = triton.knobs.runtime.interpret
    if device_type == "cuda":
        return "TRITON_INTERPRET=1 runs on CPU tensors only" if interpreted else _why_not_compiled()
    if device_type == "cpu" and interpreted:
        return None
    return "Triton needs a CUDA device, or TRITON_INTERPRET=1 for a CPU"
