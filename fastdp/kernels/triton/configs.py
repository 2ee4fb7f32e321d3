"""The shipped tile configurations, and the pure functions that pick among them."""

from typing import NamedTuple

from fastdp.kernels.triton.launch import cdiv

# Two programs for each multiprocessor of the largest devices. A constant, so that the order of
# additions does not depend on the device.
BUSY_PROGRAMS = 288


class Tiles(NamedTuple):
    """A program's output is `height × width`, and it takes `depth` terms of each sum a step."""

    height: int
    width: int
    depth: int
    warps: int
    stages: int

    def count(self, p: int, d: int) -> int:
        return cdiv(p, self.height) * cdiv(d, self.width)


GRAM_SHORT = Tiles(16, 16, 64, 4, 2)
GRAM_HALF = Tiles(64, 64, 32, 8, 3)
GRAM_GENERAL = Tiles(32, 32, 16, 4, 2)
PRODUCT_HALF = Tiles(128, 64, 32, 8, 3)
PRODUCT_GENERAL = Tiles(64, 64, 16, 8, 2)


def gram_tiles(T: int, half: bool, conv: bool) -> Tiles:
    """Patches' addresses and fp32 operands take registers that large tiles would need."""
    if conv:
        return GRAM_GENERAL
    if GRAM_SHORT.height >= T:
        return GRAM_SHORT
    return GRAM_HALF if half else GRAM_GENERAL


def product_tiles(T: int, half: bool, conv: bool) -> Tiles:
    return PRODUCT_HALF if half and not conv and PRODUCT_GENERAL.depth < T else PRODUCT_GENERAL


def samples_per_split(B: int, T: int, programs: int) -> int:
    """Splits the batch until the device is busy, while a split keeps 256 rows to pay for it."""
    return max(cdiv(B, max(1, BUSY_PROGRAMS // programs)), cdiv(256, T))
