"""The Gaussian mechanism. This is the only place where training adds noise."""

from torch import Tensor

from fastdp import ops
from fastdp.ops.noise import add_correlated_noise_


def add_gaussian_noise_(
    sums: list[Tensor],
    *,
    sensitivity: float,
    noise_multiplier: float,
    divisor: float,
    seed: int | None,
    step: int,
    draws: int,
) -> None:
    """Sets each element s of `sums` to (s + N(0, σ²C²)) / L, with independent noise.

    This is the line "Add noise" of Algorithm 1 in Abadi et al. (CCS 2016), where σ is
    `noise_multiplier`, C is `sensitivity` and L is `divisor`. None of them depends on the data.

    The noise is the sum of `draws` Gaussians, whose variances add up to σ²C². Each has a new key
    from the operating system, unless there is a `seed`: the last then follows from it and `step`.
    """
    std = noise_multiplier * sensitivity / draws**0.5
    for _ in range(draws - 1):
        ops.add_noise_(sums, std)
    ops.add_noise_(sums, std, divisor, seed, step)


def add_correlated_gaussian_noise_(
    sums: list[Tensor],
    *,
    sensitivity: float,
    noise_multiplier: float,
    divisor: float,
    correlation: float,
    secret: str,
    step: int,
    draws: int,
) -> None:
    """The same with the noise σC·(zₜ − λzₜ₋₁), where t is `step`, λ is `correlation` and z₋₁ is 0.

    All zₜ are independent and standard normal, and follow from `secret`, which serves one segment.
    """
    std = noise_multiplier * sensitivity / draws**0.5
    for left in reversed(range(draws)):
        add_correlated_noise_(
            sums, std, 1.0 if left else divisor, f"{secret} {left}", step, correlation
        )
