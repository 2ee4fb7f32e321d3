"""ε of a series of Poisson-sampled Gaussian steps, from Google's `dp-accounting`."""

import contextlib
import functools
import logging
import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

# The library underflows on rarer cuts. The allowance for rounding covers them many times over.
_RAREST_CUT = 1e-100
# Each distinct (σ, q) costs a privacy loss distribution of its own.
_MOST_KINDS = 32
# Beyond this ε no guarantee is left to tighten, and the PLD's exponentials leave float64.
_LARGEST_PLD_EPSILON = 500.0
# The library overflows outside these. Below the range ε is given as infinite.
_LEAST_NOISE, _MOST_NOISE = 1e-3, 1e9
# Composing by FFT misplaces some probability, which is taken off δ. Against extended precision it
# was at most 3.4 units of roundoff for each step; this allows ten times that.
_FFT_ERROR_EACH_STEP, _FFT_ERROR_EACH_KIND = 2.0**-48, 2.0**-43
# The library takes a Rényi divergence that has been rounded to zero for ε = 0.
_LEAST_DIVERGENCE = 1e-15
_STEPS_IN_A_BLOCK = 1 << 14


class Steps(NamedTuple):
    """Equal steps in a row, in the order of Opacus's history."""

    noise_multiplier: float
    sample_rate: float
    steps: int


class TruncatedSteps(NamedTuple):
    """The same, where a larger draw is cut to a random `max_batch_size` of its records."""

    noise_multiplier: float
    sample_rate: float
    steps: int
    dataset_size: int
    max_batch_size: int


def _kinds(history: Iterable[Steps]) -> list[Steps]:
    """Groups equal steps. If too many differ, σ is rounded down and q up, so ε can only grow."""
    exact: Counter[tuple[float, float]] = Counter()
    for noise, rate, steps in history:
        exact[min(noise, _MOST_NOISE), rate] += steps
    grouped, per_octave = exact, 256.0
    while len(grouped) > _MOST_KINDS:
        cells: dict[tuple[int, int], list[tuple[float, float]]] = {}
        for noise, rate in exact:
            octaves = math.log2(max(noise, _LEAST_NOISE)), math.log2(rate)
            cell = math.floor(octaves[0] * per_octave), math.floor(octaves[1] * per_octave)
            cells.setdefault(cell, []).append((noise, rate))
        grouped = Counter()
        for kinds in cells.values():
            worst = min(noise for noise, _ in kinds), max(rate for _, rate in kinds)
            grouped[worst] += sum(exact[kind] for kind in kinds)
        per_octave /= 2
    return [Steps(*kind, steps) for kind, steps in grouped.items()]


def _truncated_kinds(history: Iterable[TruncatedSteps]) -> list[TruncatedSteps]:
    """`_kinds` for each way of sampling apart, so that only σ is ever rounded."""
    alike: dict[tuple[float, int, int], list[Steps]] = {}
    for noise, rate, steps, size, limit in history:
        alike.setdefault((rate, size, limit), []).append(Steps(noise, rate, steps))
    return [TruncatedSteps(*kind, *key[1:]) for key, own in alike.items() for kind in _kinds(own)]


@contextlib.contextmanager
def _without_library_warnings() -> Iterator[None]:
    """Silences the warning for each order that is left out, which only loosens the bound."""

    def only_errors(record: logging.LogRecord) -> bool:
        return record.levelno >= logging.ERROR

    logger = logging.getLogger("absl")
    logger.addFilter(only_errors)
    try:
        yield
    finally:
        logger.removeFilter(only_errors)


@functools.lru_cache(maxsize=4 * _MOST_KINDS)
def _step_rdp(noise: float, rate: float, orders: tuple[float, ...] | None) -> tuple[Any, Any]:
    import dp_accounting as dp

    accountant = dp.rdp.RdpAccountant(orders)
    with _without_library_warnings():
        accountant.compose(dp.PoissonSampledDpEvent(rate, dp.GaussianDpEvent(noise)))
    unsampled = accountant.orders / (2 * noise**2)
    return accountant.orders, accountant.rdp.clip(min=unsampled.clip(max=_LEAST_DIVERGENCE))


@functools.lru_cache(maxsize=2 * _MOST_KINDS)
def _step_pld(noise: float, rate: float, interval: float, *truncation: int) -> Any:
    from dp_accounting import NeighboringRelation
    from dp_accounting.pld import privacy_loss_distribution
    from scipy.stats import binom

    size, limit = truncation or (0, 0)
    if binom.sf(limit, size, rate) > _RAREST_CUT:
        return privacy_loss_distribution.from_truncated_subsampled_gaussian_mechanism(
            *(size, rate, limit, noise, interval),
            neighboring_relation=NeighboringRelation.REPLACE_SPECIAL,
        )
    return privacy_loss_distribution.from_gaussian_mechanism(
        noise, sampling_prob=rate, value_discretization_interval=interval
    )


def divergences(entry: Steps, orders: Sequence[float] | None) -> tuple[Any, Any]:
    """The Rényi orders, and the divergence of the steps at each."""
    noise = min(max(entry.noise_multiplier, _LEAST_NOISE), _MOST_NOISE)
    used, each = _step_rdp(noise, entry.sample_rate, None if orders is None else tuple(orders))
    return used, each * (entry.steps if entry.noise_multiplier >= _LEAST_NOISE else math.inf)


def epsilon_of_divergences(orders: Any, total: Any, delta: float) -> tuple[float, float]:
    """ε, and the Rényi order that gave it."""
    from dp_accounting import rdp

    with _without_library_warnings():
        epsilon, order = rdp.compute_epsilon(orders, total, delta)
    return float(epsilon), float(order)


def rdp_epsilon(
    history: Iterable[Steps], delta: float, orders: Sequence[float] | None = None
) -> tuple[float, float]:
    """ε, and the Rényi order that gave it."""
    kinds = _kinds(history)
    if not kinds:
        return 0.0, 0.0
    if min(kind.noise_multiplier for kind in kinds) < _LEAST_NOISE:
        return math.inf, 0.0
    found = [divergences(kind, orders) for kind in kinds]
    return epsilon_of_divergences(found[0][0], sum(each for _, each in found), delta)


def _interval(kinds: Sequence[Steps | TruncatedSteps], estimate: float) -> float:
    """A grid for the privacy loss that scales with ε, so that time and memory do not."""
    # In a truncated draw, a record can take another's place, and move the sum twice as far.
    noise = min(kind.noise_multiplier / (1 + isinstance(kind, TruncatedSteps)) for kind in kinds)
    rate = max(kind.sample_rate for kind in kinds)
    # One step's loss ten standard deviations out, before and after sampling.
    reach = 10 / noise + 0.5 / noise**2
    if reach < 100:
        reach = math.log1p(rate * math.expm1(reach))
    points = 3e4 if len(kinds) <= 4 else 5e3
    return 2.0 ** math.floor(math.log2(max(estimate / 2e4, reach / points)))


@functools.lru_cache(maxsize=2 * _MOST_KINDS)
def _composed(kind: Steps | TruncatedSteps, interval: float) -> Any:
    step = _step_pld(kind.noise_multiplier, kind.sample_rate, interval, *kind[3:])
    blocks, rest = divmod(kind.steps, _STEPS_IN_A_BLOCK)
    if blocks < 8:
        return step.self_compose(kind.steps)
    # For a short distribution, the library computes its length to the power of the steps.
    total = step.self_compose(_STEPS_IN_A_BLOCK).self_compose(blocks)
    return total.compose(step.self_compose(rest)) if rest else total


def _unsampled_epsilon(history: Sequence[Steps], delta: float) -> float:
    """ε if every step took every record. The steps are then one Gaussian, with a closed form."""
    from dp_accounting import gaussian_mechanism

    precision = math.fsum(steps / min(noise, _MOST_NOISE) ** 2 for noise, _, steps in history)
    epsilon = gaussian_mechanism.get_epsilon_gaussian(precision**-0.5, delta, tol=1e-15)
    # The root is found to within rounding, on either side.
    return epsilon and float(epsilon) * (1 + 1e-6) + 1e-14


def pld_epsilon(history: Sequence[Steps | TruncatedSteps], delta: float) -> float:
    """The least of three upper bounds: from the privacy loss distribution, RDP, and no sampling."""
    untruncated = [Steps(*entry[:3]) for entry in history]
    truncated = _truncated_kinds(entry for entry in history if isinstance(entry, TruncatedSteps))
    plain = _kinds(entry for entry in history if isinstance(entry, Steps))
    kinds: list[Steps | TruncatedSteps] = [*plain, *truncated]
    estimate, _ = rdp_epsilon(untruncated, delta)
    if estimate == math.inf or not (estimate or truncated):
        return estimate
    # RDP knows nothing of truncation, and then only gives the scale.
    bound = min(math.inf if truncated else estimate, _unsampled_epsilon(untruncated, delta))
    delta -= sum(_FFT_ERROR_EACH_STEP * kind.steps + _FFT_ERROR_EACH_KIND for kind in kinds)
    is_sampled = truncated or any(kind.sample_rate < 1 for kind in kinds)
    if not is_sampled or delta <= 0 or estimate >= _LARGEST_PLD_EPSILON:
        return bound
    interval = _interval(kinds, estimate)
    total = functools.reduce(
        lambda left, right: left.compose(right), (_composed(kind, interval) for kind in kinds)
    )
    return min(bound, float(total.get_epsilon_for_delta(delta)))
