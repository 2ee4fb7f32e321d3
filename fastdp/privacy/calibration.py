"""Chooses the noise for a target ε, and on request its correlation."""

import warnings
from typing import Any, NamedTuple

from fastdp.privacy.accountant import Accountant
from fastdp.privacy.correlation import choose
from fastdp.privacy.sampling import NotingSampler, PoissonSampler

AUTO = "auto"


class Noise(NamedTuple):
    multiplier: float
    correlation: float


def calibrate(
    accountant: Accountant,
    source: NotingSampler,
    steps: int,
    correlation: float | str,
    *,
    may_correlate: bool,
    **target: float,
) -> Noise:
    """The noise at which `steps` more draws of `source` meet the target of `Accountant.calibrate`.

    For `AUTO` it reads only the rate, the steps and the budget, and may give `source` a period.
    """
    rate, scheme = source.sample_rate or 1.0, source.scheme
    pays = bool(correlation)
    if correlation == AUTO:
        correlation = 0.0
        if isinstance(source, PoissonSampler) and may_correlate and scheme.max_batch_size is None:

            def independent(rate: float, steps: int) -> float:
                return accountant.calibrate(sample_rate=rate, steps=steps, **target)

            correlation, period, ratio = choose(independent, rate, steps, scheme.sampling_period)
            source.restrict(period, None)
            pays = ratio <= 1
    if scheme.sampling_period is not None and not pays:
        warnings.warn(
            f"With sampling_period={scheme.sampling_period}, this target leaves more noise than "
            "without one. If the loader has it from an earlier run, pass the original DataLoader.",
            stacklevel=3,
        )
    settings: dict[str, Any] = source.scheme._asdict() | {"noise_correlation": correlation}
    del settings["segment"]
    multiplier = accountant.calibrate(sample_rate=rate, steps=steps, **target, **settings)
    return Noise(multiplier, float(correlation))
