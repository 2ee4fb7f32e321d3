"""ChaCha20 Gaussian noise, added and divided in one pass."""

from torch import Tensor

from fastdp.kernels.native import arguments
from fastdp.kernels.native.arguments import DTYPES, addresses
from fastdp.kernels.native.extension import compiled


def accepts_noise(tensors: list[Tensor], *stream: object) -> bool:
    return tensors[0].dtype in DTYPES


def add_noise(
    tensors: list[Tensor],
    std: float,
    divisor: float,
    key: list[int],
    nonce: int,
    first_tile: int,
    correlation: float = 0.0,
) -> None:
    first, sizes = tensors[0], list(map(Tensor.numel, tensors))
    compiled.add_noise(
        arguments.target(first),
        addresses(tensors),
        DTYPES[first.dtype],
        sizes,
        std,
        divisor,
        key,
        nonce,
        first_tile,
        correlation,
    )
