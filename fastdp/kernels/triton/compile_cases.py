"""Calls on meta tensors that together launch every tile configuration, for the compile check."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from fastdp.kernels.geometry import ConvGeometry
from fastdp.kernels.triton import KERNELS, configs
from fastdp.kernels.triton.launch import Launch, assuming, recording

# A kernel's name, a label, and the kernel's arguments.
Call = tuple[str, str, tuple[Any, ...]]

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.half, "fp32": torch.float, "tf32": torch.float}
# Odd sizes lose vector loads, and take more registers for addresses and masks.
ODD = 50_257
_B = 32


def meta(dtype: torch.dtype, *shape: int) -> Tensor:
    return torch.empty(shape, dtype=dtype, device="meta")


def _linear(dtype: torch.dtype, T: int, d: int, p: int) -> Iterator[Call]:
    a, g, label = meta(dtype, _B, T, d), meta(dtype, _B, T, p), f"T={T} d={d} p={p}"
    yield "linear_ghost_norms", label, (a, g)
    yield "linear_clipped_sum", label, (a, g, meta(torch.float, _B), meta(torch.float, p, d))
    if T > 1:
        yield "linear_sample_grads", label, (a, g)
        mask = meta(torch.bool if T <= 16 else dtype, p, d) if p == ODD else None
        yield "linear_stream_norms", label, (a, g, mask)
        for out in (None, meta(torch.float, p, d)):
            yield "linear_formed", label, (a, g, mask, meta(torch.float, _B), out)


def _segments(dtype: torch.dtype, T: int, d: int, p: int) -> Iterator[Call]:
    rows = meta(dtype, 512, T, d), meta(dtype, 512, T, p), meta(torch.int64, 512)
    args, label = (*rows, meta(torch.int64, _B + 1)), f"T={T} d={d} p={p}"
    yield "segment_norms", label, (*args, 100)
    yield "segment_products", label, (*args, meta(torch.float, 512))
    for out in (None, meta(torch.float, 2, p, d)):
        yield "segment_formed", label, (*args, _B // 2, meta(torch.float, 512), out)
    if p == ODD:
        yield "segment_products", f"{label} kept", (*args, None)


def _conv(
    dtype: torch.dtype, channels: int, size: tuple[int, ...], last: bool = False, groups: int = 1
) -> list[Call]:
    ones = (1,) * len(size)
    geometry = ConvGeometry((3,) * len(size), ones, ones, ones, groups)
    x = meta(dtype, _B, channels, *size)
    if last:
        x = x.movedim(1, -1).contiguous().movedim(-1, 1)
    total = meta(torch.float, *geometry.weight_shape(channels, channels))
    label = f"{list(x.shape[1:])} groups={groups} channels {'last' if last else 'first'}"
    return [
        ("conv_ghost_norms", label, (x, x, geometry)),
        ("conv_sample_grads", label, (x, x, geometry)),
        ("conv_clipped_sum", label, (x, x, geometry, meta(torch.float, _B), None)),
        ("conv_formed", label, (x, x, geometry, meta(torch.float, _B), None)),
        ("conv_formed", label, (x, x, geometry, meta(torch.float, _B), total)),
    ]


def _patches(dtype: torch.dtype, channels: int, size: tuple[int, ...], last: bool) -> list[Call]:
    _, label, args = _conv(dtype, channels, size, last)[0]
    return [("conv_rows", label, args), ("conv_kept_grads", label, args)]


def _grouped(dtype: torch.dtype, T: int, d: int, p: int) -> Iterator[Call]:
    a, g, label = [meta(dtype, _B, T, d)], [meta(dtype, _B, T, p)], f"T={T} d={d} p={p}"
    yield "grouped_ghost_norms", label, (a, g, [True])
    yield "grouped_clipped_sums", label, (a, g, meta(torch.float, _B), None)
    for outs in (None, [meta(torch.float, p, d)]):
        yield "grouped_formed", label, (a, g, meta(torch.float, _B), outs)


def _row_norm(dtype: torch.dtype, d: int, centred: bool = True) -> Call:
    x, label = meta(dtype, _B, 512, d), f"{'LayerNorm' if centred else 'RMSNorm'} d={d}"
    return "row_norm_backward", label, (x, x, meta(dtype, d), 1e-5, centred)


def _group_norm(dtype: torch.dtype, channels: int, pixels: int) -> Call:
    x, weight = meta(dtype, _B, 8 * channels, pixels), meta(dtype, 8 * channels)
    return "group_norm_backward", f"group={channels}×{pixels}", (x, x, weight, 8, 1e-5)


def _embedding(dtype: torch.dtype, d: int) -> Iterator[Call]:
    ids, g = meta(torch.int64, _B, 512), meta(dtype, _B, 512, d)
    yield "embedding_rows", f"d={d}", (ids, g, -1)
    yield "embedding_norms", f"d={d}", (ids, g, -1)
    yield "embedding_clipped_sum", f"d={d}", (ids, g, ODD, -1, meta(torch.float, _B), None)
    yield "tied_add_lookups", f"d={d}", (ids, g, meta(dtype, _B, 1001, d))


def _many_tensors(dtype: torch.dtype) -> Iterator[Call]:
    """Yields the calls that take lists of tensors. One binary serves all sizes of those."""
    grads, label = [meta(dtype, _B, 768), meta(dtype, _B, ODD)], f"sizes=768,{ODD}"
    yield "kept_norms", label, (grads,)
    yield "kept_clipped_sums", label, (grads, meta(torch.float, _B), None)
    yield "clip_factors", f"B={_B}", (meta(torch.float, 2, _B), 1.0)
    sums = [grad[0] for grad in grads]
    yield "add_noise", label, (sums, 1.0, 1.0, [0] * 8, 0, 0, 0.0)
    yield "add_noise", f"{label} correlated", (sums, 1.0, 1.0, [0] * 8, 1, 0, 0.5)


def _with_matrix_products(dtype: torch.dtype) -> Iterator[Call]:
    for T in (1, 16, 512):
        yield from _linear(dtype, T, 768, ODD)
    yield from _linear(dtype, 512, 768, 3072)
    yield from _segments(dtype, 1, 768, ODD)
    yield from _conv(dtype, ODD, (101,))
    yield from _conv(dtype, 64, (14, 14), last=True)
    yield from _conv(dtype, 35, (5, 7, 9))
    # The ghost norm has no tile of its own for depthwise layers, and only sums pack short T.
    yield from _conv(dtype, 64, (14, 14), groups=64)[1:]
    yield from _conv(dtype, 512, (2, 2))[2:3]


def _on_aligned_rows(dtype: torch.dtype) -> Iterator[Call]:
    """Yields the calls of the 16-bit convolution kernels that `model_cases` does not cover."""
    yield from _patches(dtype, 1001, (101,), last=False)
    yield from _patches(dtype, 64, (14, 14), last=True)
    yield from _patches(dtype, 35, (5, 7, 9), last=False)


def _without_matrix_products(dtype: torch.dtype) -> Iterator[Call]:
    yield from (_row_norm(dtype, block.width - 1) for block in configs.ROW_BLOCKS)
    # One piece with each number of warps, the largest groups that fit, and then two passes.
    for channels, pixels in ((3, 255), (63, 63), (2, 4095), (15, 976), (8, 3136), (2, ODD)):
        yield _group_norm(dtype, channels, pixels)
    yield _row_norm(dtype, 4096, centred=False)
    yield _row_norm(dtype, ODD)
    yield _row_norm(dtype, 8192, centred=False)
    yield from _embedding(dtype, ODD)
    yield from _many_tensors(dtype)


def _common(dtype: torch.dtype) -> Iterator[Call]:
    """Every kernel at an ordinary size."""
    yield from _linear(dtype, 1, 768, 3072)
    yield from _linear(dtype, 512, 768, 3072)
    yield from _segments(dtype, 16, 768, 3072)
    yield from _grouped(dtype, 197, 768, 3072)
    yield from _conv(dtype, 64, (14, 14))
    yield from _patches(dtype, 64, (14, 14), last=False)
    yield _row_norm(dtype, 768)
    yield _group_norm(dtype, 4, 784)
    yield from _embedding(dtype, 768)
    yield from _many_tensors(dtype)


def _sizes_of_one(dtype: torch.dtype) -> Iterator[Call]:
    """Yields calls with sizes of 1, which the compiler, unlike the interpreter, makes constants."""
    yield from _linear(dtype, 1, 1, 1)
    yield from _linear(dtype, 16, 1, 1)
    yield from _segments(dtype, 1, 1, 1)
    yield from _conv(dtype, 1, (1,))
    yield from _patches(dtype, 1, (1,), last=False)
    yield _row_norm(dtype, 1)
    yield _group_norm(dtype, 1, 1)
    yield from _embedding(dtype, 1)


# fp16 shares bf16's configurations, and TF32 changes matrix products only.
_CASES = {
    "bf16": (_with_matrix_products, _on_aligned_rows, _without_matrix_products),
    "fp16": (_common, _sizes_of_one),
    "fp32": (_with_matrix_products, _without_matrix_products),
    "tf32": (_with_matrix_products,),
}


def record(calls: Iterable[Call], architecture: int = 90) -> list[tuple[str, Launch]]:
    """Returns the labelled launches that `calls` would make, in each variant the tuner tries."""
    found = []
    with assuming(architecture):
        for name, label, args in calls:
            for variant, kernel in KERNELS[name].accepting(name, *args).items():
                with recording() as recorded:
                    kernel.run(*args)
                found += [(f"{variant} {label}", launch) for launch in recorded]
    return found


def launches(dtype: str, architecture: int = 90) -> list[tuple[str, Launch]]:
    """Returns the labelled launches of all the cases for one of `DTYPES`."""
    backends: Any = torch.backends
    matmul, conv = backends.cuda.matmul, backends.cudnn.conv
    before = matmul.fp32_precision, conv.fp32_precision
    matmul.fp32_precision = conv.fp32_precision = "tf32" if dtype == "tf32" else "ieee"
    try:
        return record(
            (call for case in _CASES[dtype] for call in case(DTYPES[dtype])), architecture
        )
    finally:
        matmul.fp32_precision, conv.fp32_precision = before
