"""Makes random kernel arguments with the layout of real ones, whose values are never read."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fastdp._containers import tensors_in
from fastdp.ops._tuning import signatures
from fastdp.ops._tuning.signatures import Arguments

# Compiled kernels are specialised on whether sizes, strides and addresses divide by this.
ALIGNMENT = 16
# Stand-ins, since the real key is secret and real scales may be extreme. The nonce and the block
# counter are chosen to exceed 32 bits.
_SCALARS = {
    "key": [0x9E3779B9 * word & 0xFFFFFFFF for word in range(1, 9)],
    "nonce": 2**32 + 3,
    "first_tile": 2**28 - 1,
    "std": 1.5,
    "divisor": 2.0,
    "eps": 1e-5,
}
_DEFAULT_VOCABULARY = 1 << 15
_SEED = 0xFA57D9


def strides_like(template: Tensor, shape: Sequence[int]) -> list[int]:
    """Strides for `shape` with the order, broadcasts and gaps of `template`.

    They equal the template's where the shape does, unless its gaps would take most of the memory.
    """
    strides = [0] * len(shape)
    old_reach = reach = 1
    axes = zip(template.stride(), template.shape, range(len(shape)), strict=True)
    for old, size, axis in sorted(axes):
        if old == 0:
            continue
        gap = max(old - old_reach, 0)
        if gap > 3 * reach:
            gap = ALIGNMENT + gap % ALIGNMENT
        strides[axis] = reach + gap
        if size > 1:
            old_reach, reach = old * size, strides[axis] * shape[axis]
    return strides


def _vocabulary(arguments: Arguments) -> int:
    if "out_g" in arguments:
        return arguments["out_g"].shape[2]
    if "ids" in arguments and "out" in arguments and "vocabulary" not in arguments:
        return arguments["out"].shape[1]
    return arguments.get("vocabulary", _DEFAULT_VOCABULARY)


def _random(role: str, template: Tensor, vocabulary: int, generator: torch.Generator) -> Tensor:
    shape, offset = template.shape, int(template.storage_offset()) % ALIGNMENT
    strides = strides_like(template, shape)
    length = offset + 1 + sum((n - 1) * step for n, step in zip(shape, strides, strict=True))
    # Kernels may read the padding of the last row too.
    length += -length % ALIGNMENT
    options: dict[str, Any] = {"generator": generator, "device": generator.device}
    if role == "ids":
        # Log-uniform, as in text: a few tokens repeat often.
        logs = torch.rand(length, dtype=torch.float32, **options) * math.log(vocabulary + 1)
        values = (logs.exp().long() - 1).clamp(0, vocabulary - 1)
    elif role in ("factors", "squares"):
        values = torch.rand(length, dtype=template.dtype, **options) * 0.9 + 0.1
    else:
        values = torch.randn(length, dtype=template.dtype, **options)
    return values.as_strided(shape, strides, offset)


def like(kernel: str, args: Sequence[Any], device: torch.device) -> tuple[Any, ...]:
    """Returns random arguments like `args` on `device`, the same each time. `args` may be meta.

    A tensor that a list holds twice is made once. Torch's global generator is left alone.
    """
    generator = torch.Generator(device).manual_seed(_SEED)
    arguments = signatures.named(kernel, args)
    vocabulary = _vocabulary(arguments)
    for role, value in arguments.items():
        if role in _SCALARS:
            arguments[role] = _SCALARS[role]
        elif role == "max_norm":
            # The mean norm, so that some samples are clipped and some are not.
            arguments[role] = math.sqrt(0.55 * len(arguments["squares"]))
        elif role == "order":
            arguments[role] = torch.randperm(len(value), generator=generator, device=device)
        elif role == "bounds":
            # Squares, so that the segments' lengths differ widely.
            steps = torch.arange(len(value), device=device)
            arguments[role] = steps * steps * len(arguments["order"]) // (len(value) - 1) ** 2
        elif isinstance(value, Tensor):
            arguments[role] = _random(role, value, vocabulary, generator)
        elif isinstance(value, list | tuple) and role in signatures.axes(kernel):
            distinct = {id(item): item for item in value}.items()
            made = {key: _random(role, item, vocabulary, generator) for key, item in distinct}
            arguments[role] = [made[id(item)] for item in value]
    return tuple(arguments.values())


def poison(kernel: str, args: Sequence[Any]) -> None:
    """Fills sample 1 with NaN and sample 2 with infinities, and zeroes their factors."""
    for role, value in signatures.named(kernel, args).items():
        axis = signatures.axes(kernel).get(role, "").find("B")
        for tensor in tensors_in(value) if axis >= 0 and role not in ("ids", "order") else ():
            samples = tensor.movedim(axis, 0)
            samples[1:2] = 0 if role == "factors" else math.nan
            samples[2:3] = 0 if role == "factors" else math.inf


def cancel(kernel: str, args: Sequence[Any]) -> None:
    """Makes the rows of sample 0 nearly cancel: equal inputs, and gradients that add up to zero."""
    arguments = signatures.named(kernel, args)
    for layer in signatures.layers(arguments):
        cancel("linear_ghost_norms", layer)
    if "weight" in arguments:
        # For a normalisation layer, what cancels is a large mean in the variance.
        arguments["x"][0] += 64
    elif "g" in arguments:
        rows = tuple(range(1, arguments["g"].dim() - 1)) if "geometry" in arguments else (0,)
        g = arguments["g"][0]
        g -= g.mean(rows, keepdim=True)
        if "ids" in arguments:
            arguments["ids"][0] = _vocabulary(arguments) - 1
        else:
            a = arguments["x" if "x" in arguments else "a"][0]
            a.copy_(a.mean(rows, keepdim=True).sign() + a * 2.0**-12)
