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
    """A program's output is `height × width`, and it takes `depth` terms of each sum a step."""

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
# Samples by values, for the sum of kept gradients. Large ones have programs enough for wide blocks.
KEPT_SMALL, KEPT_LARGE, LARGE_KEPT = Block(16, 128, 4), Block(4, 2048, 8), 1 << 16
# Smallest first: the first that fits is used.
ROW_BLOCKS = (Block(8, 256, 8), Block(1, 1024, 4), Block(1, 2048, 8), Block(1, 4096, 8))
# A small group leaves registers for any addresses, and a large one for those of contiguous rows.
# The largest one's x and g take 196 of the 255 that each of 256 threads has, which leaves none for
# masks either: it must fill its pieces.
SMALL_GROUP, LARGE_GROUP, LARGEST_GROUP = 8192, 16_384, 25_088


def takes_tma(programs: int, architecture: int) -> bool:
    return architecture >= 90 and programs <= MOST_TMA_PROGRAMS


def has_large_tiles(architecture: int) -> bool:
    """Whether it multiplies straight from shared memory, and has 227 KiB of that."""
    return architecture // 10 in (9, 10)


def _in_half_steps(tiles: Tiles) -> Tiles:
    """Half the rows in each step, and about as many of them on their way from memory."""
    return tiles._replace(depth=tiles.depth // 2, stages=2 * tiles.stages - 1)


def grouped_gram_tiles(T: int, architecture: int, other: bool = False) -> Tiles:
    """Large tiles, unless they would add 48 empty rows or more. `other` is the tuner's rival."""
    large = GROUPED_GRAM_LARGE
    if GROUPED_GRAM_SMALL.height >= T or (-T % large.height >= 48) != other:
        return GROUPED_GRAM_SMALL
    if architecture // 10 == 10:
        # There, whole steps spill once the biases are summed too.
        return _in_half_steps(large)
    return large if has_large_tiles(architecture) else large._replace(depth=32)


def horner_tiles(T: int, architecture: int, other: bool = False) -> Tiles:
    """A sample takes whole steps, so they are halved where its last would be half empty."""
    if not has_large_tiles(architecture):
        return HORNER_MMA
    tiles = HORNER_SMALL if other else HORNER_LARGE
    return _in_half_steps(tiles) if -T % tiles.depth >= tiles.depth // 2 else tiles


def horner_splits(B: int, T: int, programs: int) -> int:
    """Splits the batch while half of the device is idle, and a split keeps 1,024 rows."""
    return max(1, min(BUSY_PROGRAMS // 2 // programs, B, B * T // 1024))


def conv_tiles(p: int, architecture: int) -> Tiles:
    tiles = CONV_NARROW if CONV_NARROW.height >= p else CONV_WIDE
    return tiles if has_large_tiles(architecture) else tiles._replace(depth=32, stages=4)


def gram_tiles(T: int, conv: bool) -> Tiles:
    """Patches' addresses and fp32 operands take registers that large tiles would need."""
    return GRAM_SHORT if GRAM_SHORT.height >= T and not conv else GRAM_GENERAL


def product_tiles(p: int, conv: bool) -> Tiles:
    return PRODUCT_NARROW if conv and PRODUCT_NARROW.height >= p else PRODUCT_GENERAL


def packs_samples(B: int, T: int, half: bool) -> bool:
    """Whether several samples share a step of a sum, which takes 16-bit inputs to dearer TF32."""
    return (8 if half else 15) >= T and B * T < LONGEST_AXIS


def kept_block(size: int) -> Block:
    return KEPT_LARGE if size >= LARGE_KEPT else KEPT_SMALL


def row_block(d: int) -> Block | None:
    return next((block for block in ROW_BLOCKS if d <= block.width), None)


class Pieces(NamedTuple):
    """How a program holds a group: `height` channels, and the pixels cut at `edges`."""

    height: int
    edges: tuple[int, ...]

    @property
    def size(self) -> int:
        return self.height * self.edges[-1]

    @property
    def warps(self) -> int:
        """The largest groups take fewer threads again, each with twice the registers."""
        return 4 if self.size <= 1024 else 16 if 4096 < self.size <= LARGE_GROUP else 8


def _power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()


def group_pieces(channels: int, pixels: int) -> Pieces | None:
    """One piece for a small group, and up to three for a large one whose rows are aligned."""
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
    """Splits samples until the device is busy, while a split keeps 32 steps to pay for its sums."""
    steps = cdiv(cdiv(T, block.height), cdiv(4 * BUSY_PROGRAMS, B))
    return max(steps, 32) * block.height


def samples_per_split(B: int, T: int, programs: int) -> int:
    """Splits the batch until the device is busy, while a split keeps 256 rows to pay for it."""
    return max(cdiv(B, max(1, BUSY_PROGRAMS // programs)), cdiv(256, T))
