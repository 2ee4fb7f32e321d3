"""Builds, on meta tensors, the kernel calls that a layer of a given shape makes."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastdp.kernels.geometry import ConvGeometry
from fastdp.kernels.numerics import kept_dtype
from fastdp.kernels.reference.precision import products_in

# "tf32" is fp32 data with torch's TF32 settings on.
PRECISIONS = {
    "fp32": torch.float32,
    "tf32": torch.float32,
    "bf16": torch.bfloat16,
    "fp16": torch.float16,
}


class Call(NamedTuple):
    """A kernel's name, a label and meta arguments, which `synthetic.like` fills with data."""

    kernel: str
    shape: str
    args: tuple[Any, ...]


@contextlib.contextmanager
def using(precision: str) -> Iterator[torch.dtype]:
    """Turns TF32 on or off for the block, and gives the dtype."""
    with products_in("cuda", "tf32" if precision == "tf32" else "ieee"):
        yield PRECISIONS[precision]


def _meta(*shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
    return torch.empty(shape, dtype=dtype, device="meta")


def _labelled(shape: str, **kernels: tuple[Any, ...]) -> list[Call]:
    return [Call(kernel, shape, args) for kernel, args in kernels.items()]


def linear(dtype: torch.dtype, B: int, T: int, d: int, p: int, odd: bool = False) -> list[Call]:
    """Returns a linear layer's calls. With `odd` they have odd strides, a mask and a buffer."""
    a, g = _meta(B, T, d, dtype=dtype), _meta(B, T, p, dtype=dtype)
    if odd:
        a, g = _meta(B, d, T, dtype=dtype).mT, _meta(B, T, p + 3, dtype=dtype)[..., 1 : p + 1]
    mask = _meta(p, d) if odd else None
    return _labelled(
        f"B={B} T={T} d={d} p={p}",
        linear_ghost_norms=(a, g),
        linear_stream_norms=(a, g, mask),
        linear_sample_grads=(a, g),
        linear_kept_grads=(a, g),
        linear_clipped_sum=(a, g, _meta(B), _meta(d, p).T if odd else None),
        linear_formed=(a, g, mask, _meta(B), _meta(d, p).T if T % 2 else None),
    )


def segments(dtype: torch.dtype, n: int, T: int, d: int, p: int, count: int) -> list[Call]:
    """Returns the calls for `count` segments of n indices with T rows each."""
    a, g = _meta(n, T, d, dtype=dtype), _meta(n, T, p, dtype=dtype)
    rows = a, g, _meta(n, dtype=torch.int64), _meta(count + 1, dtype=torch.int64)
    return _labelled(
        f"n={n} T={T} d={d} p={p} S={count}",
        segment_norms=(*rows, 2 * d * p // (d + p)),
        segment_products=(*rows, _meta(n)),
        segment_formed=(*rows, -(-count // 3), _meta(n), _meta(3, p, d) if T == 1 else None),
    )


def grouped(
    dtype: torch.dtype, B: int, layers: Sequence[tuple[int, int, int]], add: bool = False
) -> list[Call]:
    """Returns the calls for `layers` of sizes (T, d, p), every other one with a bias.

    With `add`, the sums are added to buffers, and each layer has factors of its own.
    """
    factors = _meta(len(layers), B).T if add else _meta(B)
    activations = [_meta(B, T, d, dtype=dtype) for T, d, _ in layers]
    output_grads = [_meta(B, T, p, dtype=dtype) for T, _, p in layers]
    outs = [_meta(p, d) for _, d, p in layers] if add else None
    return _labelled(
        f"B={B} T={max(T for T, _, _ in layers)} {len(layers)} layers",
        grouped_ghost_norms=(activations, output_grads, [i % 2 == 0 for i in range(len(layers))]),
        grouped_clipped_sums=(activations, output_grads, factors, outs),
        grouped_formed=(activations, output_grads, factors, outs),
    )


def conv(
    dtype: torch.dtype,
    shape: Sequence[int],
    outputs: int,
    kernel: int,
    stride: int = 1,
    padding: int = 0,
    dilation: int = 1,
    groups: int = 1,
    channels_last: bool = False,
) -> list[Call]:
    """Returns the calls for a convolution on an input of `shape`.

    With `channels_last`, the sum is also added to a buffer.
    """
    B, channels, *size = shape
    kernels, strides, paddings, dilations = (
        (setting,) * len(size) for setting in (kernel, stride, padding, dilation)
    )
    geometry = ConvGeometry(kernels, strides, paddings, dilations, groups)
    output_size, out = geometry.output_size(size), None
    x, g = _meta(*shape, dtype=dtype), _meta(B, outputs, *output_size, dtype=dtype)
    if channels_last:
        x, g = (t.movedim(1, -1).contiguous().movedim(-1, 1) for t in (x, g))
        out = _meta(*geometry.weight_shape(channels, outputs))
    label = f"{'x'.join(map(str, shape))} p={outputs} k={kernel} s={stride}"
    of_one_group = {"conv_rows": (x, g, geometry), "conv_kept_grads": (x, g, geometry)}
    return _labelled(
        label + f" g={groups}" * (groups > 1) + " last" * channels_last,
        **(of_one_group if groups == 1 else {}),
        conv_ghost_norms=(x, g, geometry),
        conv_sample_grads=(x, g, geometry),
        conv_clipped_sum=(x, g, geometry, _meta(B), out),
        conv_formed=(x, g, geometry, _meta(B), out),
    )


def embedding(
    dtype: torch.dtype, B: int, T: int, d: int, vocabulary: int, padding_idx: int = -1
) -> list[Call]:
    """Returns an embedding's calls. With a `padding_idx`, the sum is also added to a buffer."""
    ids, g = _meta(B, T, dtype=torch.int64), _meta(B, T, d, dtype=dtype)
    out = _meta(vocabulary, d) if padding_idx >= 0 else None
    return _labelled(
        f"B={B} T={T} d={d} V={vocabulary}",
        embedding_rows=(ids, g, padding_idx),
        embedding_norms=(ids, g, padding_idx),
        embedding_clipped_sum=(ids, g, vocabulary, padding_idx, _meta(B), out),
        tied_cross_terms=(ids, g, padding_idx, g, _meta(B, T, vocabulary, dtype=dtype)),
        tied_add_lookups=(ids, g, _meta(B, vocabulary, d, dtype=kept_dtype(dtype))),
    )


def row_norm(dtype: torch.dtype, B: int, T: int, d: int, centred: bool = True) -> list[Call]:
    x = _meta(B, T, d, dtype=dtype)
    label = f"B={B} T={T} d={d}" + " rms" * (not centred)
    return _labelled(label, row_norm_backward=(x, x, _meta(d, dtype=dtype), 1e-5, centred))


def group_norm(dtype: torch.dtype, B: int, channels: int, pixels: int, groups: int) -> list[Call]:
    x, weight = _meta(B, channels, pixels, dtype=dtype), _meta(channels, dtype=dtype)
    label = f"B={B} C={channels} T={pixels} g={groups}"
    return _labelled(label, group_norm_backward=(x, x, weight, groups, 1e-5))


def parameters(dtype: torch.dtype, B: int, sizes: Sequence[int], add: bool = False) -> list[Call]:
    """Returns the calls that take many parameters at once. `add` is as for `grouped`."""
    factors = _meta(len(sizes), B).T if add else _meta(B)
    grads = [_meta(B, size, dtype=dtype) for size in sizes]
    flat = [_meta(size, dtype=dtype) for size in sizes]
    return _labelled(
        f"B={B} {len(sizes)} of up to {max(sizes)}",
        kept_norms=(grads,),
        kept_clipped_sums=(grads, factors, [_meta(size) for size in sizes] if add else None),
        clip_factors=(_meta(len(sizes), B), 1.0),
        add_noise=(flat, 1.0, 1.0, [0] * 8, 0, 0, 0.0),
    )
