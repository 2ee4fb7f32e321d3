"""Which calls are alike enough to share one choice of backend."""

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastdp.ops import signatures

# A choice holds for sizes up to this many times smaller or larger than those it was made at.
# Measuring from there, and not by fixed buckets, leaves no edge for a size to straddle.
REACH = 4
_VARYING = "BTS"
_SETTINGS = ("geometry", "groups", "centred", "vocabulary")


class ShapeClass(NamedTuple):
    """`fixed` must be equal for two calls to be alike, and `sizes` near each other."""

    fixed: Hashable
    sizes: tuple[int, ...]

    def is_near(self, sizes: tuple[int, ...]) -> bool:
        pairs = zip(self.sizes, sizes, strict=True)
        return all(mine <= REACH * other and other <= REACH * mine for mine, other in pairs)


def classify(kernel: str, args: Sequence[Any]) -> ShapeClass:
    """Reads shapes, strides, dtypes and torch's settings, never data."""
    axes = signatures.axes(kernel)
    deterministic = torch.are_deterministic_algorithms_enabled()
    fixed: list[Hashable] = [kernel, signatures.allows_tf32(kernel), deterministic]
    sizes: list[int] = []
    for role, value in signatures.named(kernel, args).items():
        if role in _SETTINGS or value is None:
            fixed.append(value)
        elif isinstance(value, Tensor):
            names, shape = axes[role], value.shape
            # Broadcast, adjacent or apart: the exact strides follow the sizes.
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
