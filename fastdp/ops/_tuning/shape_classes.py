"""Groups kernel calls into classes that are similar enough to share one choice of backend."""

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastdp.ops._tuning import signatures

# A choice holds for sizes up to this many times smaller or larger than those it was made at.
# With fixed buckets instead, a batch size that varies around a bucket's edge would be tuned twice.
REACH = 4
_VARYING = "BTS"
_SETTINGS = ("geometry", "groups", "centred", "vocabulary", "correlation")
_is_deterministic = torch.are_deterministic_algorithms_enabled


class ShapeClass(NamedTuple):
    """Two calls are in one class if their `fixed` is equal and their `sizes` are within `REACH`."""

    fixed: Hashable
    sizes: tuple[int, ...]

    def is_near(self, sizes: tuple[int, ...]) -> bool:
        pairs = zip(self.sizes, sizes, strict=True)
        return all(mine <= REACH * other and other <= REACH * mine for mine, other in pairs)


def exact_form(kernel: str, args: Sequence[Any]) -> Hashable | None:
    """All that a call's class and a kernel's `accepts` depend on. None for a call with lists."""
    form: list[Hashable] = [kernel, signatures.allows_tf32(kernel), _is_deterministic()]
    for value in args:
        if isinstance(value, Tensor):
            form += value.shape, value.stride(), value.dtype
        elif isinstance(value, list) or type(value) is tuple:
            return None
        elif type(value) is not float:
            form.append(value)
    return tuple(form)


def classify(kernel: str, args: Sequence[Any]) -> ShapeClass:
    """Returns a call's class. It reads shapes, strides, dtypes and torch's settings, never data."""
    axes = signatures.axes(kernel)
    fixed: list[Hashable] = [kernel, signatures.allows_tf32(kernel), _is_deterministic()]
    sizes: list[int] = []
    for role, value in signatures.named(kernel, args).items():
        if role in _SETTINGS or value is None:
            fixed.append(value)
        elif isinstance(value, Tensor):
            names, shape = axes[role], value.shape
            # Exact strides change with the sizes, so only note whether each is 0, 1 or larger.
            fixed += [value.dtype, *(min(stride, 2) for stride in value.stride()[1:])]
            for name, size in zip(names, shape, strict=False):
                (sizes if name in _VARYING else fixed).append(size)
            sizes.append(shape[len(names) :].numel())
        elif role in axes:
            fixed += [value[0].dtype, all(map(Tensor.is_contiguous, value))]
            sizes += [len(value), sum(map(Tensor.numel, value))]
            if "T" in axes[role]:
                # A list of layers: their widths decide the tiles, and T how full those are.
                shapes = [tensor.shape for tensor in value]
                fixed.append(frozenset(shape[2] for shape in shapes))
                sizes += [shapes[0][0], max(shape[1] for shape in shapes)]
    if kernel.startswith("linear"):
        # A single row has kernels of its own.
        fixed.append(args[0].shape[1] == 1)
    return ShapeClass(tuple(fixed), tuple(sizes))
