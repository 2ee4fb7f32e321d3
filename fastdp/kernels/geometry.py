"""The shape of a convolution."""

import math
from collections.abc import Sequence
from typing import NamedTuple


class ConvGeometry(NamedTuple):
    """One entry for each spatial axis. Padding is with zeros, the same at both ends."""

    kernel_size: tuple[int, ...]
    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]
    groups: int

    @property
    def taps(self) -> int:
        return math.prod(self.kernel_size)

    @property
    def is_pointwise(self) -> bool:
        """Whether each patch is one pixel, and each pixel one patch."""
        return max(*self.kernel_size, *self.stride) == 1 and not any(self.padding)

    def output_size(self, input_size: Sequence[int]) -> tuple[int, ...]:
        axes = zip(
            input_size, self.kernel_size, self.stride, self.padding, self.dilation, strict=True
        )
        return tuple((n + 2 * pad - gap * (k - 1) - 1) // step + 1 for n, k, step, pad, gap in axes)

    def weight_shape(self, in_channels: int, out_channels: int) -> tuple[int, ...]:
        return (out_channels, in_channels // self.groups, *self.kernel_size)

    def patch_gram_costs(self, input_shape: Sequence[int]) -> tuple[int, int]:
        """Multiply-adds for one sample's patch Grams: by unfolding, and from its pixel Gram."""
        channels, size = input_shape[1], input_shape[2:]
        rows = math.prod(self.output_size(size))
        padded = math.prod(n + 2 * pad for n, pad in zip(size, self.padding, strict=True))
        # Shifting and adding is bound by memory: an entry costs about 16 GEMM multiply-adds.
        shifts = 16 * self.groups * (padded**2 + rows * padded * sum(self.kernel_size) // 2)
        return rows**2 * channels * self.taps, math.prod(size) ** 2 * channels + shifts
