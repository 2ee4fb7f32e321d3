"""Checks the counts and probabilities that users pass."""

import numbers

from fastdp.ops.checks import positive


def count(name: str, value: int, *, least: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be an integer, not {type(value).__name__}")
    if value < least:
        raise ValueError(f"{name} must be at least {least}, not {value}")
    if value >= 2**63:
        raise ValueError(f"{name} must be below 2**63")
    return int(value)


def probability(name: str, value: float, *, or_one: bool = False) -> float:
    value = positive(name, value)
    if value > 1 or (value == 1 and not or_one):
        raise ValueError(f"{name} must be {'at most' if or_one else 'below'} 1, not {value}")
    return value
