"""Gaussian noise. `reference/noise.py` specifies the stream."""

from itertools import pairwise

from torch import Tensor

from fastdp.kernels.reference.noise import BLOCKS_PER_TILE, first_tiles
from fastdp.kernels.triton.launch import cdiv, launch
from fastdp.kernels.triton.table import tensor_table

_BLOCKS = 128


def _signed(word: int) -> int:
    return word - (word >> 63 << 64)


def add_noise(
    tensors: list[Tensor],
    std: float,
    divisor: float,
    key: list[int],
    nonce: int,
    first_tile: int,
    correlation: float = 0.0,
) -> None:
    words = [_signed(low | high << 32) for low, high in zip(key[::2], key[1::2], strict=True)]
    starts = first_tiles(tensors)
    pieces = [cdiv((stop - start) * BLOCKS_PER_TILE, _BLOCKS) for start, stop in pairwise(starts)]
    entries = [(t.data_ptr(), t.numel(), first_tile + starts[i]) for i, t in enumerate(tensors)]
    table = tensor_table(entries, pieces, tensors[0].device)
    launch(
        "noise.add_gaussians", sum(pieces), table.device, table, len(tensors),
        tensors[0].new_empty(0), float(std), float(divisor), float(correlation), *words,
        _signed(nonce), BLOCKS=_BLOCKS, CORRELATED=bool(correlation),
    )  # fmt: skip
