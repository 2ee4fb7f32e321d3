"""Keeps the steps taken on one dataset, and says what they cost."""

import copy
import dataclasses
import hashlib
import itertools
import math
import numbers
import os
import uuid
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from fastdp.errors import FastDPError
from fastdp.ops.checks import positive
from fastdp.privacy.epsilon import Steps, pld_epsilon, rdp_epsilon
from fastdp.privacy.method import Method

_STATE_VERSION = 1
_LEAST_CALIBRATED, _MOST_CALIBRATED = 2.0**-6, 2.0**20


class BudgetExhausted(FastDPError):
    """The next step would exceed the privacy budget, so it was not taken.

    Example:
        >>> accountant = fastdp.Accountant("rdp", budget=(1.0, 1e-5))
        >>> try:
        ...     accountant.step(noise_multiplier=1.0, sample_rate=1.0)
        ... except fastdp.BudgetExhausted:
        ...     print(len(accountant), "steps taken")
        0 steps taken
    """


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


def _checked(noise_multiplier: float, sample_rate: float, steps: int) -> Steps:
    return Steps(
        positive("noise_multiplier", noise_multiplier, or_zero=True),
        probability("sample_rate", sample_rate, or_one=True),
        count("steps", steps),
    )


class Stage(NamedTuple):
    """Equal steps in a row. Those that were added by hand have no method."""

    entry: Steps
    method: Method | None


def _total(stages: Iterable[Stage]) -> int:
    return sum(stage.entry.steps for stage in stages)


def _stages(history: Iterable[Any], methods: Iterable[Any] | None) -> list[Stage]:
    entries = [_checked(*entry) for entry in history]
    if methods is None:
        return [Stage(entry, Method()) for entry in entries]
    known = (None if method is None else Method.read(method) for method in methods)
    return [Stage(*pair) for pair in zip(entries, known, strict=True)]


def read_runs(state_dict: Mapping[str, Any]) -> dict[str, list[Stage]]:
    """The steps in the state of one of fastdp's accountants, or of Opacus's."""
    try:
        if "version" not in state_dict:
            stages = _stages(state_dict["history"], None)
            history = [stage.entry for stage in stages]
            return {hashlib.sha256(repr(history).encode()).hexdigest(): stages}
        if state_dict["version"] == _STATE_VERSION:
            runs, methods = state_dict["runs"].items(), state_dict.get("methods", {})
            return {str(run): _stages(history, methods.get(run)) for run, history in runs}
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise ValueError(f"The accountant's state is damaged: {error!r}") from error
    raise ValueError(
        f"The accountant's state has version {state_dict['version']!r}, which needs a newer fastdp"
    )


@dataclasses.dataclass
class _Allowance:
    """Steps that are known to fit the budget, at this much noise or more and this rate or less."""

    noise_multiplier: float = math.inf
    sample_rate: float = 0.0
    left: int = 0
    stride: int = 1024  # How many steps the next allowance will try to clear.
    epsilon: float = 0.0  # At its end.


def _stride_to(room: float, stride: int, growth: float) -> float:
    """Nearly as many steps as fit into `room` of ε, if `stride` of them add `growth`."""
    return 0.85 * stride * max(room, 0) / growth if growth > 0 else math.inf


class Accountant:
    """The ε of Gaussian steps on Poisson batches, for adding or removing one record.

    It is computed by Google's `dp-accounting`, with an allowance for rounding: ε errs upwards.

    Args:
        mechanism: "pld" (also under Opacus's name "prv"), or the looser "rdp".
        budget: `(epsilon, delta)`. A step that would exceed it raises `BudgetExhausted`.

    Raises:
        ValueError: For another mechanism, or a budget that is not a positive ε and a δ below 1.

    Example:
        >>> accountant = fastdp.Accountant()
        >>> accountant.step(noise_multiplier=1.0, sample_rate=0.01, steps=1000)
        >>> round(accountant.get_epsilon(delta=1e-5), 1)
        1.8
    """

    def __init__(
        self, mechanism: str = "pld", *, budget: tuple[float, float] | None = None
    ) -> None:
        if mechanism not in ("pld", "prv", "rdp"):
            reason = ": it can understate ε" if mechanism == "gdp" else ""
            raise ValueError(
                f"The accountant must be 'pld', 'prv' or 'rdp', not {mechanism!r}{reason}"
            )
        if budget is not None:
            if not isinstance(budget, Sequence) or len(budget) != 2:
                raise TypeError(f"budget must be a pair (epsilon, delta), not {budget!r}")
            budget = positive("budget's ε", budget[0]), probability("budget's δ", budget[1])
        self._mechanism, self._budget = mechanism, budget
        # Each accountant adds to a run of its own, so that a loaded state can be merged with it.
        self._run, self._process = uuid.uuid4().hex, os.getpid()
        self._runs: dict[str, list[Stage]] = {}
        self._allowance = _Allowance()

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Starts a new run: a copy's steps must not be mistaken for the original's in a merge."""
        vars(self).update(copy.deepcopy(state), _run=uuid.uuid4().hex, _process=os.getpid())
        self._allowance = _Allowance()
        for stages in self._runs.values():  # Those of release 0.1.0 have no methods.
            stages[:] = (Stage(one, Method()) if isinstance(one, Steps) else one for one in stages)

    def mechanism(self) -> str:
        """The name that it was made with."""
        return self._mechanism

    @property
    def __fastdp_budget__(self) -> object:
        """Equal for accountants that refuse the same steps. This is internal."""
        return self._budget and (self._budget, self._mechanism)

    @property
    def history(self) -> tuple[Steps, ...]:
        """`(noise_multiplier, sample_rate, steps)` for each stretch of equal steps."""
        return tuple(
            Steps(noise, rate, _total(alike))
            for stages in self._runs.values()
            for (noise, rate), alike in itertools.groupby(stages, lambda stage: stage.entry[:2])
        )

    @history.setter
    def history(self, history: Iterable[tuple[float, float, int]]) -> None:
        entries, known = [_checked(*entry) for entry in history], self.history
        # What is on record of the present steps stays, if they do.
        kept = len(known) if tuple(entries[: len(known)]) == known else 0
        self._run, self._allowance = uuid.uuid4().hex, _Allowance()
        self._runs = self._runs if kept else {}
        self._runs[self._run] = [Stage(entry, None) for entry in entries[kept:]]

    @property
    def __fastdp_stages__(self) -> list[Stage]:
        """The steps, with how they were taken. This is internal."""
        return [stage for stages in self._runs.values() for stage in stages]

    def __fastdp_run__(self, name: str | None = None) -> str:
        """Returns the name of the run that new steps join, after changing it to `name` if given.

        This is internal. Ranks record their common steps under one name, so that merging their
        states counts them once.
        """
        if self._process != os.getpid():
            # A fork is a copy too.
            self._run, self._process = uuid.uuid4().hex, os.getpid()
        self._run = name or self._run
        return self._run

    def __len__(self) -> int:
        """The number of steps."""
        return _total(self.__fastdp_stages__)

    def step(self, *, noise_multiplier: float, sample_rate: float, steps: int = 1) -> None:
        """Records steps. Call it before their result is used, as it may refuse them."""
        self.__fastdp_add__(_checked(noise_multiplier, sample_rate, steps), None)

    def __fastdp_add__(self, entry: Steps, method: Method | None) -> None:
        """`step` for an optimizer, which says how the steps are taken. This is internal."""
        if self._budget is not None:
            self._spend(entry, *self._budget)
        stages = self._runs.setdefault(self.__fastdp_run__(), [])
        if stages and (stages[-1].entry[:2], stages[-1].method) == (entry[:2], method):
            stages[-1] = Stage(entry._replace(steps=stages[-1].entry.steps + entry.steps), method)
        else:
            stages.append(Stage(entry, method))

    def get_epsilon(self, delta: float, alphas: Sequence[float] | None = None) -> float:
        """An upper bound on ε so far. `alphas` are the Rényi orders of the "rdp" mechanism."""
        if alphas is not None:
            return self.get_privacy_spent(delta=delta, alphas=alphas)[0]
        return self._epsilon_after([], probability("delta", delta))

    def get_privacy_spent(
        self, *, delta: float, alphas: Sequence[float] | None = None
    ) -> tuple[float, float]:
        """ε and the best Rényi order."""
        if self._mechanism != "rdp":
            raise ValueError("Rényi orders belong to the 'rdp' accountant: use get_epsilon(delta)")
        if alphas is not None and (not len(alphas) or min(alphas) <= 1):
            raise ValueError(f"alphas must be orders above 1, not {alphas!r}")
        return rdp_epsilon(self.history, probability("delta", delta), alphas)

    def calibrate(
        self,
        *,
        target_epsilon: float,
        target_delta: float,
        sample_rate: float,
        steps: int,
        epsilon_tolerance: float = 0.01,
    ) -> float:
        """The σ at which `steps` more steps bring ε, with what is spent, to just under the target.

        σ is at least 1/64. For targets below 100, ε ends within `epsilon_tolerance` and 1%.
        """
        from scipy.optimize import brentq

        target = positive("target_epsilon", target_epsilon)
        delta = probability("target_delta", target_delta)
        tolerance = min(positive("epsilon_tolerance", epsilon_tolerance), target / 100)
        planned = _checked(1, sample_rate, steps)
        tried: dict[float, float] = {}

        def excess(log_noise: float) -> float:
            noise = 2.0**log_noise
            if noise not in tried:
                more = [planned._replace(noise_multiplier=noise)]
                tried[noise] = self._epsilon_after(more, delta)
            close = target - tolerance <= tried[noise] <= target
            return 0.0 if close else math.log(min(max(tried[noise] / target, 1e-3), 1e3))

        low = high = 0.0
        while excess(high) > 0:
            if 2.0**high >= _MOST_CALIBRATED:
                raise ValueError(
                    f"No noise multiplier up to {_MOST_CALIBRATED:.0e} reaches target_epsilon="
                    f"{target:g} at δ={delta:g} in {steps} steps, with ε="
                    f"{self.get_epsilon(delta):.3g} spent already. Raise the target."
                )
            low, high = high, high + 2
        while excess(low) < 0 and 2.0**low > _LEAST_CALIBRATED:
            low, high = low - 1, low
        if excess(low) > 0 > excess(high):
            brentq(excess, low, high, xtol=1e-5, maxiter=30, disp=False)
        return min(noise for noise, epsilon in tried.items() if epsilon <= target)

    def state_dict(self) -> dict[str, Any]:
        """The steps so far, as plain values that suit JSON."""
        runs = self._runs.items()
        return {
            "version": _STATE_VERSION,
            "runs": {run: [tuple(entry) for entry, _ in stages] for run, stages in runs},
            "methods": {run: [one and one._asdict() for _, one in stages] for run, stages in runs},
        }

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Adds the steps that it does not know yet: going back to a checkpoint refunds nothing."""
        for run, history in read_runs(state_dict).items():
            if _total(history) > _total(self._runs.get(run, ())):
                self._runs[run] = history
        self._allowance = _Allowance()

    def _epsilon_after(self, more: list[Steps], delta: float) -> float:
        history = [*self.history, *more]
        if self._mechanism == "rdp":
            return rdp_epsilon(history, delta)[0]
        return pld_epsilon(history, delta)

    def _spend(self, entry: Steps, epsilon: float, delta: float) -> None:
        """Refuses steps beyond the budget. It clears many at once, since computing ε is slow."""
        (noise, rate, steps), allowed = entry, self._allowance
        if noise < allowed.noise_multiplier or rate > allowed.sample_rate or steps > allowed.left:
            last = (self._runs.get(self._run) or [Stage(entry, None)])[-1].entry
            # Under a falling schedule the allowance has to cover the coming σ as well.
            fall = noise / last.noise_multiplier if noise < last.noise_multiplier else 1
            decay = fall ** (1.1 / last.steps)
            stride, spent = max(allowed.stride, steps), allowed.epsilon
            while True:
                floor = noise * max(decay ** (stride - steps), 0.8)
                reached = self._epsilon_after([Steps(floor, rate, stride)], delta)
                if reached <= epsilon:
                    break
                if stride == steps:
                    raise BudgetExhausted(
                        f"This step would bring ε to {reached:.6g}, above the budget of "
                        f"{epsilon:g} at δ={delta:g}, so it was not taken. The model so far is "
                        "within the budget: catch fastdp.BudgetExhausted to stop here."
                    )
                spent = self._epsilon_after([], delta)
                fewer = _stride_to(epsilon - spent, stride, reached - spent)
                stride = max(int(min(fewer, 0.75 * stride)), steps)
            more = int(min(_stride_to(epsilon - reached, stride, reached - spent), 2 * stride))
            allowed = self._allowance = _Allowance(floor, rate, stride, more, reached)
        allowed.left -= steps
