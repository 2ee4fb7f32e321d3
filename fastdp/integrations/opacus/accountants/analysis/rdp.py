"""Rényi divergences of the subsampled Gaussian and their ε, with Opacus's signatures."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from fastdp.ops.checks import positive
from fastdp.privacy.arguments import probability
from fastdp.privacy.epsilon import Steps, divergences, epsilon_of_divergences

Orders = float | Sequence[float]


def _checked(orders: Orders) -> tuple[float, ...]:
    listed = tuple(np.atleast_1d(orders).astype(float).tolist())
    if not listed or min(listed) <= 1:
        raise ValueError(f"orders must be above 1, not {orders!r}")
    return listed


def compute_rdp(*, q: float, noise_multiplier: float, steps: int, orders: Orders) -> Any:
    """The divergence at each of `orders`, or at that one order."""
    noise = positive("noise_multiplier", noise_multiplier, or_zero=True)
    entry = Steps(noise, probability("q", q, or_one=True), 1)
    found = divergences(entry, _checked(orders))[1] * positive("steps", steps)
    return found if np.ndim(orders) else float(found[0])


def get_privacy_spent(*, orders: Orders, rdp: Orders, delta: float) -> tuple[float, float]:
    """ε, and the order that gives it."""
    return epsilon_of_divergences(_checked(orders), np.atleast_1d(rdp), probability("delta", delta))
