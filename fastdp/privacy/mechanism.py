"""The Gaussian mechanism. This is the only place where training adds noise."""

from torch import Tensor

from fastdp import ops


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
