"""The shipped tile configurations, and the pure functions that pick among them."""

from typing import NamedTuple

from fastdp.kernels.triton.launch import cdiv

# Two programs for each multiprocessor of the largest devices. A constant, so that the order of
# additions does not depend on the device.
BUSY_PROGRAMS = 288
# Offsets are 64-bit, but positions along one axis are 32-bit.
LONGEST_AXIS = 1 << 30


class Tiles(NamedTuple):
    """A program's output is `height × width`, and it takes `depth` terms of each sum a step."""

    height: int
    width: int
    depth: int
    warps: int
    stages: int

    def needed(self, p: int, d: int) -> int:
        return cdiv(p, self.height) * cdiv(d, self.width)


class Block(NamedTuple):
    """The `height × width` values that a normalisation program holds in registers at once."""

    height: int
    width: int
    warps: int


GRAM_SHORT = Tiles(16, 16, 64, 4, 2)
GRAM_HALF = Tiles(64, 64, 32, 8, 3)
GRAM_GENERAL = Tiles(32, 32, 16, 4, 2)
PRODUCT_HALF = Tiles(128, 64, 32, 8, 3)
PRODUCT_GENERAL = Tiles(64, 64, 16, 8, 2)
PRODUCT_NARROW = Tiles(16, 16, 32, 4, 2)
# Smallest first: the first that fits is used.
ROW_BLOCKS = (Block(8, 256, 8), Block(1, 1024, 4), Block(1, 2048, 8), Block(1, 4096, 8))
GROUP_BLOCKS = (
    Block(4, 256, 4),
    Block(16, 64, 4),
    Block(16, 256, 8),
    Block(64, 64, 8),
    Block(8, 1024, 16),
    Block(2, 4096, 16),
)


def gram_tiles(T: int, half: bool, conv: bool) -> Tiles:
    """Patches' addresses and fp32 operands take registers that large tiles would need."""
    if conv:
        return GRAM_GENERAL
    if GRAM_SHORT.height >= T:
        return GRAM_SHORT
    return GRAM_HALF if half else GRAM_GENERAL


def product_tiles(T: int, p: int, half: bool, conv: bool) -> Tiles:
    if conv:
        return PRODUCT_NARROW if PRODUCT_NARROW.height >= p else PRODUCT_GENERAL
    return PRODUCT_HALF if half and PRODUCT_GENERAL.depth < T else PRODUCT_GENERAL


def packs_samples(B: int, T: int, half: bool) -> bool:
    """Whether several samples share a step of a sum, which takes 16-bit inputs to dearer TF32."""
    return (8 if half else 15) >= T and B * T < LONGEST_AXIS


def row_block(d: int) -> Block | None:
    return next((block for block in ROW_BLOCKS if d <= block.width), None)


def group_block(channels: int, pixels: int) -> Block | None:
    fitting = (b for b in GROUP_BLOCKS if channels <= b.height and pixels <= b.width)
    return next(fitting, None)


def rows_per_split(B: int, T: int, block: Block) -> int:
    """Splits samples until the device is busy, while a split keeps 16 steps to pay for its sums."""
    steps = cdiv(cdiv(T, block.height), cdiv(4 * BUSY_PROGRAMS, B))
    return max(steps, 16) * block.height


def samples_per_split(B: int, T: int, programs: int) -> int:
    """Splits the batch until the device is busy, while a split keeps 256 rows to pay for it."""
    return max(cdiv(B, max(1, BUSY_PROGRAMS // programs)), cdiv(256, T))
