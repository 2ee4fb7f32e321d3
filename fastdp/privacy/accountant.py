"""Keeps the steps taken on one dataset, and says what they cost."""

import copy
import dataclasses
import itertools
import math
import os
import uuid
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from fastdp.errors import FastDPError
from fastdp.ops.checks import positive
from fastdp.privacy.arguments import probability
from fastdp.privacy.epsilon import Steps, TruncatedSteps, pld_epsilon, rdp_epsilon
from fastdp.privacy.method import Method
from fastdp.privacy.scheme import PLAIN, Scheme
from fastdp.privacy.stages import (
    Runs,
    Stage,
    checked_steps,
    equivalent,
    read_runs,
    saved_form,
    total_steps,
)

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


def _by_hand(entry: Steps, options: dict[str, Any]) -> Stage:
    """Steps that a caller describes. With a sampling period, they are a segment of their own."""
    if unknown := sorted(options.keys() - (set(Scheme._fields) - {"segment"})):
        raise TypeError(f"An accountant takes no argument {', '.join(unknown)}")
    scheme = Scheme(**options).checked(entry.sample_rate)
    segment = None if scheme.sampling_period is None else uuid.uuid4().hex
    return Stage(entry, None, scheme._replace(segment=segment))


def _from_history(
    noise: float, rate: float, steps: int, size: int | None = None, limit: int | None = None
) -> Stage:
    truncation = {"dataset_size": size, "max_batch_size": limit}
    return _by_hand(checked_steps(noise, rate, steps), truncation)


@dataclasses.dataclass
class _Allowance:
    """Steps that are known to fit the budget, at this much noise or more and this rate or less."""

    noise_multiplier: float = math.inf
    sample_rate: float = 0.0
    left: int = 0
    stride: int = 1024  # How many steps the next allowance will try to clear.
    epsilon: float = 0.0  # At its end.
    scheme: Scheme = PLAIN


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
        self._runs: Runs = {}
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
    def history(self) -> tuple[Steps | TruncatedSteps, ...]:
        """`(noise_multiplier, sample_rate, steps)` for each stretch of equal steps.

        Truncated ones also have `dataset_size` and `max_batch_size`. Those with a sampling period
        come last, as the plain steps that they are accounted as.
        """
        # A segment may go on in another run, and is accounted whole.
        parts = [[one for one in run if not one.scheme.segment] for run in self._runs.values()]
        parts.append([one for one in self.__fastdp_stages__ if one.scheme.segment])
        return tuple(
            kind._replace(steps=sum(entry.steps for entry in alike))
            for entries in map(equivalent, parts)
            for kind, alike in itertools.groupby(entries, lambda entry: entry._replace(steps=0))
        )

    @history.setter
    def history(self, history: Iterable[Sequence[Any]]) -> None:
        stages, known = [_from_history(*entry) for entry in history], self.history
        # What is on record of the present steps stays, if they do.
        kept = len(known) if tuple(equivalent(stages[: len(known)])) == known else 0
        self._run, self._allowance = uuid.uuid4().hex, _Allowance()
        self._runs = self._runs if kept else {}
        self._runs[self._run] = stages[kept:]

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
        return total_steps(self.__fastdp_stages__)

    def step(
        self, *, noise_multiplier: float, sample_rate: float, steps: int = 1, **scheme: Any
    ) -> None:
        """Records steps. Call it before their result is used, as it may refuse them.

        `scheme` may be `sampling_period` with `noise_correlation`, for all steps of one segment, or
        `max_batch_size` with `dataset_size`, for truncated Poisson sampling.
        """
        stage = _by_hand(checked_steps(noise_multiplier, sample_rate, steps), scheme)
        earlier = self._runs.get(self.__fastdp_run__(), [])
        if stage.scheme.noise_correlation and any(
            one.method is None and one.scheme.noise_correlation for one in earlier
        ):
            raise ValueError(
                "Add all steps with a noise_correlation in one call, since they can cost more "
                "together than apart. For a separate run, load the state of another accountant."
            )
        self.__fastdp_add__(stage)

    def __fastdp_add__(self, stage: Stage) -> None:
        """`step` for an optimizer, which says how the steps are taken. This is internal."""
        self.__fastdp_check__(stage.scheme)
        if self._budget is not None:
            self._spend(stage, *self._budget)
        stages, entry = self._runs.setdefault(self.__fastdp_run__(), []), stage.entry
        if stages and (stages[-1].entry[:2], *stages[-1][1:]) == (entry[:2], *stage[1:]):
            steps = stages[-1].entry.steps + entry.steps
            stages[-1] = stage._replace(entry=entry._replace(steps=steps))
        else:
            stages.append(stage)

    def __fastdp_check__(self, scheme: Scheme) -> None:
        """Refuses steps that it cannot account. This is internal."""
        if self._mechanism == "rdp" and scheme.max_batch_size is not None:
            raise ValueError("The 'rdp' accountant cannot account max_batch_size. Use 'pld'.")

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
        return rdp_epsilon(self._equivalent([]), probability("delta", delta), alphas)

    def calibrate(
        self,
        *,
        target_epsilon: float,
        target_delta: float,
        sample_rate: float,
        steps: int,
        epsilon_tolerance: float = 0.01,
        **scheme: Any,
    ) -> float:
        """The σ at which `steps` more steps bring ε, with what is spent, to just under the target.

        σ is at least 1/64. For targets below 100, ε ends within `epsilon_tolerance` and 1%.
        `scheme` is as for `step`.
        """
        from scipy.optimize import brentq

        target = positive("target_epsilon", target_epsilon)
        delta = probability("target_delta", target_delta)
        tolerance = min(positive("epsilon_tolerance", epsilon_tolerance), target / 100)
        planned = _by_hand(checked_steps(1, sample_rate, steps), scheme)
        tried: dict[float, float] = {}

        def excess(log_noise: float) -> float:
            noise = 2.0**log_noise
            if noise not in tried:
                more = [planned._replace(entry=planned.entry._replace(noise_multiplier=noise))]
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
        return saved_form(self._runs)

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Adds the steps that it does not know yet: going back to a checkpoint refunds nothing."""
        for run, history in read_runs(state_dict).items():
            if total_steps(history) > total_steps(self._runs.get(run, ())):
                self._runs[run] = history
        self._allowance = _Allowance()

    def _equivalent(self, more: list[Stage]) -> Any:
        stages = [*self.__fastdp_stages__, *more]
        for stage in stages:
            self.__fastdp_check__(stage.scheme)
        return equivalent(stages)

    def _epsilon_after(self, more: list[Stage], delta: float) -> float:
        history = self._equivalent(more)
        if self._mechanism == "rdp":
            return rdp_epsilon(history, delta)[0]
        return pld_epsilon(history, delta)

    def _spend(self, stage: Stage, epsilon: float, delta: float) -> None:
        """Refuses steps beyond the budget. It clears many at once, since computing ε is slow."""
        (noise, rate, steps), allowed = stage.entry, self._allowance
        is_covered = noise >= allowed.noise_multiplier and rate <= allowed.sample_rate
        if not (is_covered and steps <= allowed.left and stage.scheme == allowed.scheme):
            last = (self._runs.get(self._run) or [stage])[-1].entry
            # Under a falling schedule the allowance has to cover the coming σ as well.
            may_fall = noise < last.noise_multiplier and stage.scheme.segment is None
            fall = noise / last.noise_multiplier if may_fall else 1
            decay = fall ** (1.1 / last.steps)
            stride, spent = max(allowed.stride, steps), allowed.epsilon
            while True:
                floor = noise * max(decay ** (stride - steps), 0.8)
                reached = self._epsilon_after(
                    [stage._replace(entry=Steps(floor, rate, stride))], delta
                )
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
            allowed = self._allowance = _Allowance(floor, rate, stride, more, reached, stage.scheme)
        allowed.left -= steps
