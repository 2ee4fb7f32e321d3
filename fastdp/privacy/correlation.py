"""What correlated noise costs in privacy, and when it pays. See docs/correlated-noise.md."""

import functools
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

# Beyond this many cycles, the limit for endless training is as good as the exact value.
_MOST_CYCLES = 20_000
# A smaller gain in the summed noise does not make up for the larger noise of each step.
_MOST_ERROR_RATIO = 0.9


@functools.lru_cache(maxsize=256)
def sensitivity(correlation: float, period: int, steps: int) -> float:
    """s = maxᵣ ‖M[:, r::m]‖₂, where Mᵢⱼ = λ^(i−j) is `[steps, steps]` and lower triangular."""
    from scipy.linalg import eigvalsh_tridiagonal

    if not correlation:
        return 1.0
    decay = correlation + 2.0**-24  # The kernels round it to float32.
    carried, cycles = decay**period, math.ceil(steps / period)
    limit = (1 + carried) / ((1 - carried) * (1 - decay**2))
    if cycles > _MOST_CYCLES:
        return math.sqrt(limit)
    # The largest is for r = 0. With yₐ = xₐ + λᵐyₐ₋₁, the product with x is λᵗyₐ at step t of cycle
    # a. So s² is the largest ratio of Σ wₐyₐ² to Σ (yₐ − λᵐyₐ₋₁)², whose matrix is tridiagonal.
    lengths = np.minimum(period, steps - period * np.arange(cycles))
    weights = (1 - decay ** (2.0 * lengths)) / (1 - decay**2)
    diagonal = np.append(np.full(cycles - 1, 1 + carried**2), 1) / weights
    beside = -carried / np.sqrt(weights[:-1] * weights[1:])
    (least,) = eigvalsh_tridiagonal(diagonal, beside, select="i", select_range=(0, 0))
    return 1 / math.sqrt(max(least - 2.0**-46 * diagonal.max(), 1 / limit))


def summed_noise(noise_multiplier: float, correlation: float, steps: int) -> float:
    """The root mean square, over all steps, of the noise that has been added up to then."""
    return noise_multiplier * math.sqrt(1 + (1 - correlation) ** 2 * (steps - 1) / 2)


class Choice(NamedTuple):
    noise_correlation: float
    sampling_period: int | None
    error_ratio: float  # Of `summed_noise`, to that of independent noise at the same ε.


def _periods(sample_rate: float, steps: int) -> Iterator[int]:
    longest = min(math.floor(1 / sample_rate + 1e-9), steps)
    for power in range(1, longest.bit_length() + 1):
        # The last cycle costs as much as a whole one.
        yield min(math.ceil(steps / max(round(steps / 2**power), 1)), longest)


def choose(
    calibrated: Callable[[float, int], float], sample_rate: float, steps: int, period: int | None
) -> Choice:
    """The λ, and the m unless it is given, that leave the least noise in the sums of the steps.

    `calibrated(rate, steps)` is the σ of independent noise that meets the target.
    """
    from scipy.optimize import minimize_scalar

    independent = summed_noise(calibrated(sample_rate, steps), 0, steps)

    def best_for(period: int) -> Choice:
        noise = calibrated(min(sample_rate * period, 1.0), math.ceil(steps / period))

        def ratio(correlation: float) -> float:
            needed = noise * sensitivity(correlation, period, steps)
            return summed_noise(needed, correlation, steps) / independent

        correlation = round(float(minimize_scalar(ratio, bounds=(0, 0.999)).x), 3)
        return Choice(correlation, period, ratio(correlation))

    if period is not None:
        return best_for(period)
    tried = [Choice(0.0, None, 1.0)]
    for choice in map(best_for, dict.fromkeys(_periods(sample_rate, steps))):
        tried.append(choice)
        if len(tried) > 3 and choice.error_ratio > tried[-2].error_ratio > tried[-3].error_ratio:
            break
    best = min(tried, key=lambda choice: choice.error_ratio)
    return best if best.error_ratio <= _MOST_ERROR_RATIO else tried[0]
