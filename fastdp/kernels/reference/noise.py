"""Gaussian noise from ChaCha20. Every backend produces this same stream.

The cipher is the original one: a 256-bit key, a 64-bit block counter and a 64-bit nonce. Noise
comes in tiles of 256 values from 16 consecutive blocks, and each tensor starts on a new tile.
Value 16·w + b of a tile comes from word w of its block b, so vector lanes need no transpose.

Words 2k and 2k+1 make one Box-Muller pair. The first, extended by the low byte of the second,
gives u = (n + ½)·2⁻⁴⁰ and the radius √(−2 ln u), which reaches 7.5. The high 24 bits of the
second give the angle 2π(m + ½)·2⁻²⁴. Word 2k gets the cosine and word 2k+1 the sine.
"""

import itertools
import math

import torch
from torch import Tensor

from fastdp.kernels.numerics import wide

TILE = 256
BLOCKS_PER_TILE = 16
CONSTANTS = (0x61707865, 0x3320646E, 0x79622D32, 0x6B206574)
_WORD = 0xFFFFFFFF
# Few enough for the cipher's state to stay in a CPU's cache; an accelerator wants fewer launches.
_CPU_TILES_AT_ONCE, _ACCELERATOR_TILES_AT_ONCE = 1 << 11, 1 << 16


def first_tiles(tensors: list[Tensor]) -> list[int]:
    """The tile that each tensor starts on, followed by the number of tiles in all."""
    return [0, *itertools.accumulate(-(-tensor.numel() // TILE) for tensor in tensors)]


def _add_xor_rotate(total: Tensor, addend: Tensor, target: Tensor, bits: int) -> None:
    target ^= total.add_(addend)
    carried = (target >> (32 - bits)).bitwise_and_((1 << bits) - 1)
    target.bitwise_left_shift_(bits).bitwise_or_(carried)


def _keystream(key: list[int], nonce: int, blocks: Tensor) -> Tensor:
    """The 16 words of each of the numbered blocks, as int64 `[16, blocks]`."""
    words = (*CONSTANTS, *key, 0, 0, nonce & _WORD, nonce >> 32)
    start = torch.stack([torch.full_like(blocks, word) for word in words])
    start[12], start[13] = blocks & _WORD, blocks >> 32
    a, b, c, d = start.to(torch.int32).split(4)
    for turn in (1, -1) * 10:
        for left, right in ((16, 12), (8, 7)):
            _add_xor_rotate(a, b, d, left)
            _add_xor_rotate(c, d, b, right)
        # Rolling the rows turns the columns into diagonals, and back.
        b, c, d = b.roll(-turn, 0), c.roll(2, 0), d.roll(turn, 0)
    return (torch.cat([a, b, c, d]) + start) & _WORD


def _gaussians(key: list[int], nonce: int, tiles: range, like: Tensor) -> Tensor:
    dtype = wide(like.dtype)
    first, last = tiles.start * BLOCKS_PER_TILE, tiles.stop * BLOCKS_PER_TILE
    words = _keystream(key, nonce, torch.arange(first, last, device=like.device))
    even, odd = words[0::2], words[1::2]
    uniform = ((even << 8 | odd & 0xFF).to(dtype) + 0.5) * 2.0**-40
    radius = (-2 * uniform.log()).sqrt()
    angle = ((odd >> 8).to(dtype) + 0.5) * (2 * math.pi * 2.0**-24)
    pairs = torch.stack([radius * angle.cos(), radius * angle.sin()], 1)
    return pairs.view(16, len(tiles), BLOCKS_PER_TILE).transpose(0, 1).flatten()


def add_noise(
    tensors: list[Tensor],
    std: float,
    divisor: float,
    key: list[int],
    nonce: int,
    first_tile: int,
    correlation: float = 0.0,
) -> None:
    """t ← (t + std·(z − correlation·z′)) / divisor, computed in the wide dtype and rounded once.

    z′ is the stream of the nonce before, which is at least 0 unless `correlation` is zero.
    The tensors are contiguous and not empty, and share a dtype and a device. `key` is eight
    32-bit words, and the first tensor starts on tile `first_tile` of the stream.
    """
    starts = first_tiles(tensors)
    at_once = _CPU_TILES_AT_ONCE if tensors[0].is_cpu else _ACCELERATOR_TILES_AT_ONCE
    for begin in range(0, starts[-1], at_once):
        end = min(begin + at_once, starts[-1])
        tiles = range(first_tile + begin, first_tile + end)
        noise = _gaussians(key, nonce, tiles, tensors[0])
        if correlation:
            noise.sub_(_gaussians(key, nonce - 1, tiles, tensors[0]), alpha=correlation)
        for tensor, (start, stop) in zip(tensors, itertools.pairwise(starts), strict=True):
            if start < end and begin < stop:
                part = tensor.view(-1)[max(begin - start, 0) * TILE : (end - start) * TILE]
                z = noise[max(start - begin, 0) * TILE :][: len(part)]
                part.copy_((part + std * z) / divisor)
