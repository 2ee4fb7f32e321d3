"""Norms, clip factors and clipped sums of kept gradients, many tensors to a call."""

from operator import attrgetter

import torch
from torch import Tensor

from fastdp.kernels import factor_rows
from fastdp.kernels.native import arguments
from fastdp.kernels.native.arguments import DTYPES, addresses, new_floats
from fastdp.kernels.native.extension import compiled

# One CUDA block sums a sample's squares, which would leave most of a GPU idle on larger tensors.
MAX_CUDA_NORM_SIZE = 1 << 18
_dtype_of = attrgetter("dtype")


def _share_a_dtype(grads: list[Tensor]) -> bool:
    return grads[0].dtype in DTYPES and len(set(map(_dtype_of, grads))) == 1


def accepts_norms(grads: list[Tensor]) -> bool:
    first = grads[0]
    fits = first.is_cpu or max(map(Tensor.numel, grads)) <= MAX_CUDA_NORM_SIZE * first.shape[0]
    return fits and _share_a_dtype(grads)


def kept_norms(grads: list[Tensor]) -> Tensor:
    grads = list(map(Tensor.contiguous, grads))
    first = grads[0]
    samples = first.shape[0]
    sizes = [grad.numel() // samples for grad in grads]
    norms = new_floats(first, len(grads), samples)
    compiled.kept_norms(
        arguments.target(first),
        addresses(grads),
        DTYPES[first.dtype],
        sizes,
        samples,
        norms.data_ptr(),
    )
    return norms


def accepts_sums(grads: list[Tensor], factors: Tensor, outs: list[Tensor] | None) -> bool:
    wide = factors.dtype is torch.float32 and all(out.dtype is torch.float32 for out in outs or ())
    return wide and _share_a_dtype(grads)


def kept_clipped_sums(
    grads: list[Tensor], factors: Tensor, outs: list[Tensor] | None
) -> list[Tensor]:
    grads, (rows, stride) = list(map(Tensor.contiguous, grads)), factor_rows.in_memory(factors)
    if outs is None:
        sums = [new_floats(factors, *grad.shape[1:]) for grad in grads]
    else:
        sums = [out.contiguous() for out in outs]
    pointers = addresses(sums)
    if len(set(pointers)) < len(pointers) and outs is not None:
        # Two threads must not add to one buffer.
        return [
            out.add_(total)
            for out, total in zip(outs, kept_clipped_sums(grads, factors, None), strict=True)
        ]
    compiled.kept_clipped_sums(
        arguments.target(factors),
        addresses(grads),
        DTYPES[grads[0].dtype],
        list(map(Tensor.numel, sums)),
        factors.shape[0],
        rows.data_ptr(),
        stride,
        pointers,
        outs is not None,
    )
    if outs is None:
        return sums
    return [
        out if out is total else out.copy_(total) for out, total in zip(outs, sums, strict=True)
    ]


def accepts_factors(squares: Tensor, max_norm: float) -> bool:
    return squares.dtype is torch.float32


def clip_factors(squares: Tensor, max_norm: float) -> tuple[Tensor, Tensor]:
    squares = squares.contiguous()
    parts, samples = squares.shape
    factors, norms = squares.new_empty(samples), squares.new_empty(samples)
    compiled.clip_factors(
        arguments.target(squares),
        squares.data_ptr(),
        parts,
        samples,
        max_norm,
        factors.data_ptr(),
        norms.data_ptr(),
    )
    return factors, norms
