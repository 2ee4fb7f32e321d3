"""Gaussian noise. `reference/noise.py` specifies the stream."""

from torch import Tensor

from fastdp.kernels.reference.noise import BLOCKS_PER_TILE, first_tiles
from fastdp.kernels.triton.launch import cdiv, launch

_BLOCKS = 128


def _signed(word: int) -> int:
    return word - (word >> 63 << 64)


def add_noise(
    tensors: list[Tensor], std: float, divisor: float, key: list[int], nonce: int, first_tile: int
) -> None:
    words = [_signed(low | high << 32) for low, high in zip(key[::2], key[1::2], strict=True)]
    starts = first_tiles(tensors)
    for tensor, start, stop in zip(tensors, starts, starts[1:], strict=False):
        launch(
            "noise.add_gaussians", cdiv((stop - start) * BLOCKS_PER_TILE, _BLOCKS), tensor.device,
            tensor, tensor.numel(), float(std), float(divisor), first_tile + start, *words,
            _signed(nonce), BLOCKS=_BLOCKS,
        )  # fmt: skip
