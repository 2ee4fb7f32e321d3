"""Scales a call down, so that trying kernels on it takes bounded memory and time."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fastdp.kernels.geometry import ConvGeometry
from fastdp.ops import signatures
from fastdp.ops.signatures import Arguments
from fastdp.ops.synthetic import ALIGNMENT, strides_like

# Axes and how short each may get, in the order that least changes which kernel is faster.
# "*" stands for each spatial axis of a convolution, and for the size of each tensor of a list.
_CUTS = (("B", 4), ("p", 4096), ("TS*", 256), ("pd", 256), ("B", 1), ("TS*", 32), ("pd", 32))


def _meta(template: Tensor, shape: Sequence[int]) -> Tensor:
    if len(shape) != template.dim():
        return torch.empty(shape, dtype=template.dtype, device="meta")
    strides, offset = strides_like(template, shape), int(template.storage_offset()) % ALIGNMENT
    reach = sum(n * step for n, step in zip(shape, strides, strict=True))
    storage = torch.empty(offset + reach + 1, dtype=template.dtype, device="meta")
    return storage.as_strided(shape, strides, offset)


def _halved(size: int) -> int:
    if size <= 2 * ALIGNMENT:
        return (size + 1) // 2
    return size // (2 * ALIGNMENT) * ALIGNMENT + size % ALIGNMENT


def _cropped(size: Sequence[int], geometry: ConvGeometry, longest: int) -> list[int]:
    """An image in which the kernel still fits."""
    axes = zip(size, geometry.kernel_size, geometry.dilation, strict=True)
    return [min(n, max(longest, gap * (k - 1) + 1)) for n, k, gap in axes]


def _resized(kernel: str, arguments: Arguments, sizes: dict[str, int]) -> Arguments:
    resized = dict(arguments)
    for role, names in signatures.axes(kernel).items():
        value, leading = arguments.get(role), [sizes.get(name, 0) for name in names]
        if isinstance(value, Tensor):
            trailing = list(value.shape[len(names) :])
            if "geometry" in arguments and role == "x":
                trailing = _cropped(trailing, arguments["geometry"], sizes["*"])
            elif "geometry" in arguments and role == "g":
                trailing = list(arguments["geometry"].output_size(resized["x"].shape[2:]))
            resized[role] = _meta(value, leading + trailing)
        elif value is not None:
            resized[role] = []
            for item in value:
                own = item.shape[len(names) :]
                trailing = list(own) if own.numel() <= sizes["*"] else [sizes["*"]]
                resized[role].append(_meta(item, leading + trailing))
    if "vocabulary" in arguments:
        resized["vocabulary"] = sizes["p"]
    return resized


def _sizes(kernel: str, arguments: Arguments) -> dict[str, int]:
    sizes = {"p": arguments["vocabulary"]} if "vocabulary" in arguments else {}
    for role, names in signatures.axes(kernel).items():
        value = arguments.get(role)
        for tensor in signatures.tensors_in(value):
            sizes.update(zip(names, tensor.shape, strict=False))
            if not isinstance(value, Tensor):
                sizes["*"] = max(sizes.get("*", 0), tensor.shape[len(names) :].numel())
    if "geometry" in arguments:
        sizes["*"] = max(arguments["x"].shape[2:])
    return sizes


def elements(kernel: str, args: Sequence[Any]) -> int:
    """The size of a call's arguments, and of the gradients or the Gram built from them."""
    arguments = signatures.named(kernel, args)
    sizes = _sizes(kernel, arguments)
    weight, rows = sizes.get("p", 0) * sizes.get("d", 0), sizes.get("T", 0)
    if "geometry" in arguments:
        weight = math.prod(arguments["geometry"].weight_shape(sizes["C"], sizes["P"]))
        rows = arguments["g"].shape[2:].numel()
    copies = sizes["B"] if kernel.endswith("sample_grads") else 1
    built = rows * rows if "ghost" in kernel else copies * weight
    return sum(tensor.numel() for tensor in signatures.tensors_in(args)) + built


def within(kernel: str, args: Sequence[Any], limit: int) -> tuple[Any, ...]:
    """Meta arguments like `args`, with axes halved until the call has at most `limit` elements.

    Sizes keep their remainder modulo 16. A convolution keeps its channels, even above the limit.
    """
    arguments = signatures.named(kernel, args)
    sizes = _sizes(kernel, arguments)
    small = tuple(_resized(kernel, arguments, sizes).values())
    for names, least in _CUTS:
        while elements(kernel, small) > limit:
            long = [name for name in names if sizes.get(name, 0) >= 2 * least]
            if not long:
                break
            longest = max(long, key=sizes.__getitem__)
            sizes[longest] = _halved(sizes[longest])
            small = tuple(_resized(kernel, arguments, sizes).values())
    return small
