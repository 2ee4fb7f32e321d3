"""The shipped tile configurations, and the pure functions that pick among them."""

from typing import NamedTuple

from fastdp.kernels.triton.launch import cdiv

# Two programs for each multiprocessor of the largest devices. A constant, so that the order of
# additions does not depend on the device.
BUSY_PROGRAMS = 288
# Offsets are 64-bit, but positions along one axis are 32-bit.
LONGEST_AXIS = 1 << 30
# Each program has up to 512 bytes of TMA descriptors, which Triton 3.6 finds by a 32-bit offset.
MOST_TMA_PROGRAMS = 1 << 22


class Tiles(NamedTuple):
    """A tile configuration: a program's output is `height × width`, summed `depth` terms a step."""

    height: int
    width: int
    depth: int
    warps: int
    stages: int

    def needed(self, p: int, d: int) -> int:
        return cdiv(p, self.height) * cdiv(d, self.width)

    @property
    def schedule(self) -> dict[str, int]:
        return {"DEPTH": self.depth, "num_warps": self.warps, "num_stages": self.stages}

    @property
    def options(self) -> dict[str, int]:
        """For a launch that computes tiles of `[p,d]`."""
        return {"TILE_P": self.height, "TILE_D": self.width, **self.schedule}


class Block(NamedTuple):
    """The `height × width` values that a program holds in registers at once."""

    height: int
    width: int
    warps: int


GRAM_SHORT = Tiles(16, 16, 64, 4, 2)
GRAM_GENERAL = Tiles(32, 32, 16, 4, 2)
PRODUCT_HALF = Tiles(128, 64, 32, 8, 3)
# With `PRODUCT_HALF`, adding a tile to a sum of any strides spills on sm_80.
FORMED_GROUPED = Tiles(64, 64, 32, 8, 3)
PRODUCT_GENERAL = Tiles(64, 64, 16, 8, 2)
PRODUCT_NARROW = Tiles(16, 16, 32, 4, 2)
# For 16-bit operands with aligned rows, from here on.
PACKED_ALIGNED = Tiles(64, 64, 16, 4, 3)
GROUPED_GRAM_LARGE = Tiles(128, 128, 64, 8, 4)
GROUPED_GRAM_SMALL = Tiles(64, 64, 64, 4, 4)
HORNER_LARGE = Tiles(128, 256, 64, 8, 4)
HORNER_SMALL = Tiles(128, 128, 64, 4, 3)
HORNER_MMA = Tiles(128, 128, 32, 4, 4)
CONV_WIDE = Tiles(128, 128, 64, 4, 3)
CONV_NARROW = Tiles(64, 128, 64, 4, 3)
# Blocks of samples × values for summing kept gradients. Large tensors fill the GPU with wide ones.
KEPT_SMALL, KEPT_LARGE, LARGE_KEPT = Block(16, 128, 4), Block(4, 2048, 8), 1 << 16
# Smallest first: the first that fits is used.
ROW_BLOCKS = (Block(8, 256, 8), Block(1, 1024, 4), Block(1, 2048, 8), Block(1, 4096, 8))
# The most values in a GroupNorm group that one program holds. A small group may have any strides,
# and a large one must be contiguous, to save registers for addresses. In the largest, x and g take
# 196 of each thread's 255 registers. That leaves none for masks, so it must fill its pieces.
SMALL_GROUP, LARGE_GROUP, LARGEST_GROUP = 8192, 16_384, 25_088


def takes_tma(programs: int, architecture: int) -> bool:
    return architecture >= 90 and programs <= MOST_TMA_PROGRAMS


def has_large_tiles(architecture: int) -> bool:
    """Whether the GPU multiplies straight from shared memory, and has 227 KiB of it."""
    return architecture // 10 in (9, 10)


def _in_half_steps(tiles: Tiles) -> Tiles:
    """Halves the depth of a step and adds stages, so that about as much data is prefetched."""
    return tiles._replace(depth=tiles.depth // 2, stages=2 * tiles.stages - 1)


def grouped_gram_tiles(T: int, architecture: int, other: bool = False) -> Tiles:
    """Picks the grouped ghost norms' tiles: large, unless that adds 48 or more empty rows.

    `other` reverses that choice, for the tuner to try.
    """
    large = GROUPED_GRAM_LARGE
    if GROUPED_GRAM_SMALL.height >= T or (-T % large.height >= 48) != other:
        return GROUPED_GRAM_SMALL
    if architecture // 10 == 10:
        # On sm_100, full-depth steps spill registers when the biases are summed too.
        return _in_half_steps(large)
    return large if has_large_tiles(architecture) else large._replace(depth=32)


def horner_tiles(T: int, architecture: int, other: bool = False) -> Tiles:
    """Picks the grouped clipped sums' tiles. `other` gives the smaller size, for the tuner to try.

    Each sample takes whole steps, so the steps are halved if its last would be half empty.
    """
    if not has_large_tiles(architecture):
        return HORNER_MMA
    tiles = HORNER_SMALL if other else HORNER_LARGE
    return _in_half_steps(tiles) if -T % tiles.depth >= tiles.depth // 2 else tiles


def horner_splits(B: int, T: int, programs: int) -> int:
    """Returns how many parts to split the batch into, if its tiles alone would leave the GPU idle.

    Each part keeps at least 1,024 rows.
    """
    return max(1, min(BUSY_PROGRAMS // 2 // programs, B, B * T // 1024))


def conv_tiles(p: int, architecture: int) -> Tiles:
    tiles = CONV_NARROW if CONV_NARROW.height >= p else CONV_WIDE
    return tiles if has_large_tiles(architecture) else tiles._replace(depth=32, stages=4)


def gram_tiles(T: int, conv: bool) -> Tiles:
    """Picks the general ghost norm's tiles. They are small, to leave registers for addresses."""
    return GRAM_SHORT if GRAM_SHORT.height >= T and not conv else GRAM_GENERAL


def product_tiles(p: int, conv: bool) -> Tiles:
    return PRODUCT_NARROW if conv and PRODUCT_NARROW.height >= p else PRODUCT_GENERAL


def packs_samples(B: int, T: int, half: bool) -> bool:
    """Whether T is short enough for a clipped sum to pack several samples into each step.

    The limit is lower for 16-bit inputs, since packing moves them to slower TF32 products.
    """
    return (8 if half else 15) >= T and B * T < LONGEST_AXIS


def kept_block(size: int) -> Block:
    return KEPT_LARGE if size >= LARGE_KEPT else KEPT_SMALL


def row_block(d: int) -> Block | None:
    return next((block for block in ROW_BLOCKS if d <= block.width), None)


class Pieces(NamedTuple):
    """How a program holds one GroupNorm group: `height` channels, and pixels cut at `edges`."""

    height: int
    edges: tuple[int, ...]

    @property
    def size(self) -> int:
        return self.height * self.edges[-1]

    @property
    def warps(self) -> int:
        """Warps for each program. The largest groups get fewer, so threads have more registers."""
        return 4 if self.size <= 1024 else 16 if 4096 < self.size <= LARGE_GROUP else 8


def _power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()


def group_pieces(channels: int, pixels: int) -> Pieces | None:
    """Plans how a GroupNorm group fits one program's registers, or returns None if it does not.

    A small group takes one piece, and a large one with aligned rows up to three.
    """
    height = max(_power_of_two(channels), 2)
    if height > 64:
        return None
    whole = Pieces(height, (0, max(_power_of_two(pixels), 64)))
    if whole.size <= SMALL_GROUP:
        return whole
    edges = [0]
    while (left := pixels - edges[-1]) > 0:
        width = max(_power_of_two(left), 64)
        last = len(edges) == 3 or width == max(left, 64)
        edges.append(edges[-1] + (width if last else width // 2))
    pieces = Pieces(height, tuple(edges))
    limit = LARGEST_GROUP if pieces.size == channels * pixels else LARGE_GROUP
    return pieces if pixels % 16 == 0 and pieces.size <= limit else None


def rows_per_split(B: int, T: int, block: Block) -> int:
    """Returns how many of a sample's rows one program takes in LayerNorm's or RMSNorm's backward.

    Samples are split to keep the GPU busy, but each part keeps 32 steps to pay for its own sums.
    """
    steps = cdiv(cdiv(T, block.height), cdiv(4 * BUSY_PROGRAMS, B))
    return max(steps, 32) * block.height


def samples_per_split(B: int, T: int, programs: int) -> int:
    """Returns how many samples one program takes in a clipped sum.

    The batch is split to keep the GPU busy, but each part keeps 256 rows to pay for its own sum.
    """
    return max(cdiv(B, max(1, BUSY_PROGRAMS // programs)), cdiv(256, T))
