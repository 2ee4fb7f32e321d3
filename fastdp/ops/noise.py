"""In-place Gaussian noise from ChaCha20."""

import functools
import hashlib
import numbers
import os
import struct
from collections.abc import Sequence

import torch
from torch import Tensor

from fastdp.errors import FastDPError
from fastdp.kernels.numerics import wide
from fastdp.kernels.reference.noise import first_tiles
from fastdp.ops import checks
from fastdp.ops.library import launch_in_place, operator


def _key(seed: int | str | None) -> list[int]:
    if seed is None:
        key = os.urandom(32)
    else:
        key = hashlib.sha256(f"fastdp noise {seed}".encode()).digest()
    return list(struct.unpack("<8I", key))


def check_seed(seed: int | None) -> int | None:
    if seed is None:
        return None
    if isinstance(seed, bool) or not isinstance(seed, numbers.Integral):
        raise TypeError(f"seed must be an integer or None, not {type(seed).__name__}")
    if not -(2**63) <= seed < 2**63:
        raise ValueError(f"seed must fit a signed 64-bit integer, not {seed}")
    return int(seed)


@functools.lru_cache(maxsize=16)
def check_scale(
    std: float, divisor: float, dtype: torch.dtype, std_name: str = "std", name: str = "divisor"
) -> None:
    """Refuses noise that tensors of `dtype` cannot hold, or that would be rounded to nothing."""
    computed, stored = torch.finfo(wide(dtype)), torch.finfo(dtype)
    if not computed.tiny <= divisor <= 1 / computed.tiny:
        raise ValueError(f"{name} is {divisor:g}, which is out of range for {dtype}")
    # No value exceeds 7.5σ.
    if std and not (computed.tiny <= std <= computed.max / 8 and std / divisor <= stored.max / 8):
        raise ValueError(
            f"{std_name} is {std:g}, which with {name}={divisor:g} gives noise that is out of "
            f"range for {dtype}"
        )


def _in_memory_order(tensor: Tensor) -> Tensor:
    return tensor.permute(sorted(range(tensor.dim()), key=tensor.stride, reverse=True))


def _is_captured(tensors: Sequence[Tensor]) -> bool:
    """Whether a CUDA graph is being captured on the current GPU, or on one of the tensors'."""
    for index in {-1, *(tensor.get_device() for tensor in tensors if tensor.is_cuda)}:
        with torch.cuda.device(index):
            if torch.cuda.is_current_stream_capturing():
                return True
    return False


@operator(mutates=["tensors"])
def add_noise_(
    tensors: Sequence[Tensor],
    std: float,
    divisor: float = 1.0,
    seed: int | None = None,
    step: int = 0,
) -> None:
    """Sets t ← (t + N(0, std²)) / divisor for every element of every tensor, in place.

    The tensors may differ in shape, dtype and device. Each value is computed in fp32 or wider and
    rounded once. Every element gets independent noise, from ChaCha20 through Box-Muller. It is a
    floating-point Gaussian: see docs/numerics.md.

    Without a seed, each call takes a new 256-bit key from the operating system, and torch's seed
    has no effect. With one, the noise is a function of `seed` and `step`. Whoever knows the seed
    can subtract the noise, and the same pair must never be used twice.

    Raises:
        ValueError: If `std` or `step` is negative, `divisor` is not above zero, or the list holds
            a tensor twice.
        FastDPError: While a CUDA graph is being captured, since each replay would repeat the noise.

    Example:
        >>> import torch
        >>> from fastdp import ops
        >>> total = torch.full((100_000,), 8.0)
        >>> ops.add_noise_([total], std=2.0, divisor=4)
        >>> round(total.mean().item(), 1), round(total.std().item(), 1)
        (2.0, 0.5)
    """
    _add(tensors, std, divisor, _key(seed), step, 0.0)


def add_correlated_noise_(
    tensors: Sequence[Tensor],
    std: float,
    divisor: float,
    secret: str,
    step: int,
    correlation: float,
) -> None:
    """`add_noise_` with zₜ − λzₜ₋₁ in place of z, where t is `step` and z₋₁ is zero.

    Each zₜ follows from `secret`, so zₜ₋₁ is drawn again and not stored. This is no torch op, whose
    arguments a profiler could record.
    """
    _add(tensors, std, divisor, _key(secret), step, correlation if step else 0.0)


def _add(
    tensors: Sequence[Tensor],
    std: float,
    divisor: float,
    key: list[int],
    step: int,
    correlation: float,
) -> None:
    checks.positive("std", std, or_zero=True)
    checks.positive("divisor", divisor)
    if step < 0:
        raise ValueError(f"step must be zero or more, not {step}")
    if torch.cuda.is_initialized() and _is_captured(tensors):
        raise FastDPError(
            "Noise cannot be captured in a CUDA graph: every replay would add the same noise. "
            "Call optimizer.step() outside the graph."
        )
    for tensor in checks.kinds(tensors):
        checks.dense("each of tensors", tensor, tensor)
    alike: dict[tuple[torch.device, torch.dtype], list[Tensor]] = {}
    for tensor in tensors:
        if tensor.requires_grad or not tensor.is_contiguous():
            checks.writable("each of tensors", tensor)
            tensor = _in_memory_order(tensor)
        if checks.has_data(tensor):
            alike.setdefault((tensor.device, tensor.dtype), []).append(tensor)
    checks.apart("tensors", tensors)
    for _, dtype in alike:
        check_scale(std * (1 + correlation), divisor, dtype)
    tile = 0
    for group in alike.values():
        # The tensor itself where its elements have no gaps between them, and otherwise a copy.
        dense = list(map(Tensor.contiguous, group))
        arguments = dense, std, divisor, key, step, tile, correlation
        launch_in_place("add_noise", dense[:1], arguments, group)
        for tensor, noised in zip(group, dense, strict=True):
            if noised is not tensor:
                tensor.copy_(noised)
        if len(alike) > 1:
            tile += first_tiles(dense)[-1]
