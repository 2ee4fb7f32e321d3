"""Scales a call down, so that checking and timing kernels on it takes bounded memory and time."""

import math
from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from fastdp._containers import tensors_in
from fastdp.kernels.geometry import ConvGeometry
from fastdp.ops._tuning import signatures
from fastdp.ops._tuning.signatures import Arguments
from fastdp.ops._tuning.synthetic import ALIGNMENT, strides_like

# The axes to shrink and their least sizes, starting with those that least affect a kernel's speed.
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
    """Roughly halves a size. A large one keeps its remainder modulo `ALIGNMENT`."""
    if size <= 2 * ALIGNMENT:
        return (size + 1) // 2
    return size // (2 * ALIGNMENT) * ALIGNMENT + size % ALIGNMENT


def _capped(size: int, cap: int) -> int:
    while size > cap:
        size = _halved(size)
    return size


def _cropped(size: Sequence[int], geometry: ConvGeometry, longest: int) -> list[int]:
    """Crops an image's size to `longest`, but not below the span of the convolution's kernel."""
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
                shape = [*map(_capped, item.shape, leading), *trailing]
                resized[role].append(_meta(item, shape))
    if "vocabulary" in arguments:
        resized["vocabulary"] = sizes["p"]
    return resized


def _sizes(kernel: str, arguments: Arguments) -> dict[str, int]:
    sizes = {"p": arguments["vocabulary"]} if "vocabulary" in arguments else {}
    for role, names in signatures.axes(kernel).items():
        value = arguments.get(role)
        for tensor in tensors_in(value):
            for name, size in zip(names, tensor.shape, strict=False):
                sizes[name] = max(sizes.get(name, 0), size)
            if not isinstance(value, Tensor):
                sizes["*"] = max(sizes.get("*", 0), tensor.shape[len(names) :].numel())
    if "geometry" in arguments:
        sizes["*"] = max(arguments["x"].shape[2:])
    return sizes


def elements(kernel: str, args: Sequence[Any]) -> int:
    """Counts the elements of a call's arguments, and of the gradients, patches or Gram it builds.

    A tensor that is passed several times counts once.
    """
    arguments = signatures.named(kernel, args)
    sizes = _sizes(kernel, arguments)
    weight, rows = sizes.get("p", 0) * sizes.get("d", 0), sizes.get("T", 0)
    if layers := signatures.layers(arguments):
        weight = sum(a.shape[2] * g.shape[2] for a, g in layers)
    if "geometry" in arguments:
        weight = math.prod(arguments["geometry"].weight_shape(sizes["C"], sizes["P"]))
        rows = arguments["g"].shape[2:].numel()
    if kernel == "conv_rows":
        built = sizes["B"] * rows * weight // sizes["P"]
    elif kernel == "segment_products":
        built = weight * sizes["S"]
    elif "ghost" in kernel:
        built = rows * rows
    else:
        built = weight * (sizes["B"] if kernel.endswith("_grads") else 1)
    distinct = {id(tensor): tensor for tensor in tensors_in(args)}
    return sum(tensor.numel() for tensor in distinct.values()) + built


def _form(tensor: Tensor) -> Hashable:
    return tensor.shape, tensor.stride()


def within(kernel: str, args: Sequence[Any], limit: int) -> tuple[Any, ...]:
    """Returns meta arguments like `args`, shrunk until the call has at most `limit` elements.

    Sizes keep their remainder modulo 16. A convolution keeps its channels, even above the limit.
    Of several layers with equal shapes, only one is kept.
    """
    arguments = signatures.one_layer_of_each_form(signatures.named(kernel, args))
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


def _sharing_inputs(arguments: Arguments) -> tuple[Any, ...]:
    """Saves memory by using one tensor for read-only list entries of equal shape and strides."""
    shared = dict(arguments)
    for role, value in arguments.items():
        if role not in signatures.WRITTEN and isinstance(value, list):
            first: dict[Hashable, Tensor] = {}
            shared[role] = [
                first.setdefault(_form(item), item) if isinstance(item, Tensor) else item
                for item in value
            ]
    return tuple(shared.values())


def with_fewer_samples(kernel: str, args: Sequence[Any], limit: int) -> tuple[Any, ...]:
    """Returns meta arguments like `args` with a smaller batch, for timing.

    Layers, widths and lengths decide which kernel is fastest, so they stay. The batch is halved
    until the call has at most `limit` elements more than a call on one sample.
    """
    arguments = signatures.named(kernel, args)
    sizes = _sizes(kernel, arguments)
    if "B" not in sizes:
        return within(kernel, args, limit)

    def form(samples: int) -> tuple[Any, ...]:
        return _sharing_inputs(_resized(kernel, arguments, sizes | {"B": samples}))

    samples, most = sizes["B"], limit + elements(kernel, form(1))
    while elements(kernel, form(samples)) > most:
        samples = _halved(samples)
    return form(samples)
