"""What decides the ε of some steps, besides their noise multiplier and their sampling rate."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from fastdp.ops.checks import positive
from fastdp.privacy.arguments import count

_MOST_CORRELATION = 0.9999
_ONE_ROUNDED_UP = 1 + 1e-12


def checked_correlation(correlation: float) -> float:
    if isinstance(correlation, str):
        raise ValueError(
            f"noise_correlation is {correlation!r}, but must be a number. Only with a target ε, it "
            "may be 'auto'."
        )
    if positive("noise_correlation", correlation, or_zero=True) > _MOST_CORRELATION:
        raise ValueError(
            f"noise_correlation must be at most {_MOST_CORRELATION}, not {correlation}"
        )
    return float(correlation)


class Scheme(NamedTuple):
    """By default, Poisson sampling with independent noise."""

    noise_correlation: float = 0.0
    sampling_period: int | None = None
    # The same for all steps that continue one cycle of groups, and one series of noise.
    segment: str | None = None
    # Both count the units of one rank.
    max_batch_size: int | None = None
    dataset_size: int | None = None

    def checked(self, sample_rate: float) -> "Scheme":
        """Returns it with plain values, or refuses a combination for which no ε is known."""
        names = ("sampling_period", "max_batch_size", "dataset_size")
        given = ((name, getattr(self, name)) for name in names)
        counts: Any = {name: count(name, value) for name, value in given if value is not None}
        own = self._replace(noise_correlation=checked_correlation(self.noise_correlation), **counts)
        period = own.sampling_period
        if own.noise_correlation and period is None:
            raise ValueError(
                "noise_correlation needs Poisson sampling with a sampling_period, which keeps the "
                "steps of each record apart. No ε is known for correlated noise on other batches."
            )
        if period is not None and period * sample_rate > _ONE_ROUNDED_UP:
            longest = math.floor(_ONE_ROUNDED_UP / sample_rate)
            raise ValueError(
                f"sampling_period={period} is too long for the sampling rate {sample_rate:g}: "
                f"their product must be at most 1. Make it {longest} or less."
            )
        if period is not None and own.max_batch_size is not None:
            raise ValueError("No ε is known for max_batch_size with a sampling_period. Give one.")
        if (own.max_batch_size is None) != (own.dataset_size is None):
            raise ValueError("max_batch_size and dataset_size must be given together")
        return own

    @classmethod
    def read(cls, saved: Mapping[str, Any], sample_rate: float) -> "Scheme":
        """Raises `TypeError` or `ValueError` unless it is what `_asdict` gave."""
        scheme = cls(**saved).checked(sample_rate)
        if not isinstance(scheme.segment, type(None) if scheme.sampling_period is None else str):
            raise TypeError(f"segment is {scheme.segment!r}")
        return scheme


PLAIN = Scheme()
