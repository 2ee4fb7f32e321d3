"""An accountant's steps: their saved form, and the Poisson-sampled steps that they amount to."""

import hashlib
import math
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from fastdp.ops.checks import positive
from fastdp.privacy.arguments import count, probability
from fastdp.privacy.correlation import sensitivity
from fastdp.privacy.epsilon import Steps, TruncatedSteps
from fastdp.privacy.method import Method
from fastdp.privacy.scheme import PLAIN, Scheme

# Only a state with a scheme needs the second, which keeps it from a fastdp that would ignore that.
_PLAIN_VERSION, _VERSION = 1, 2


class Stage(NamedTuple):
    """Equal steps in a row. Those that were added by hand have no method."""

    entry: Steps
    method: Method | None
    scheme: Scheme = PLAIN


Runs = dict[str, list[Stage]]


def checked_steps(noise_multiplier: float, sample_rate: float, steps: int) -> Steps:
    return Steps(
        positive("noise_multiplier", noise_multiplier, or_zero=True),
        probability("sample_rate", sample_rate, or_one=True),
        count("steps", steps),
    )


def total_steps(stages: Iterable[Stage]) -> int:
    return sum(stage.entry.steps for stage in stages)


def equivalent(stages: Iterable[Stage]) -> list[Steps | TruncatedSteps]:
    """Steps with independent noise whose ε bounds that of `stages`."""
    found: list[Steps | TruncatedSteps] = []
    segments = Counter[tuple[float, float, Scheme]]()
    for entry, _, scheme in stages:
        if scheme.sampling_period is not None:
            segments[entry.noise_multiplier, entry.sample_rate, scheme] += entry.steps
        elif scheme.dataset_size is not None and scheme.max_batch_size is not None:
            found.append(TruncatedSteps(*entry, scheme.dataset_size, scheme.max_batch_size))
        else:
            found.append(entry)
    for (noise, rate, scheme), steps in segments.items():
        period = scheme.sampling_period or 1
        noise /= sensitivity(scheme.noise_correlation, period, steps)
        found.append(Steps(noise, min(rate * period, 1.0), math.ceil(steps / period)))
    return found


def saved_form(runs: Runs) -> dict[str, Any]:
    def listed(part: Any) -> dict[str, list[Any]]:
        return {run: list(map(part, stages)) for run, stages in runs.items()}

    state = {
        "version": _PLAIN_VERSION,
        "runs": listed(lambda stage: tuple(stage.entry)),
        "methods": listed(lambda stage: stage.method and stage.method._asdict()),
    }
    if all(stage.scheme == PLAIN for stages in runs.values() for stage in stages):
        return state
    return state | {"version": _VERSION, "schemes": listed(lambda stage: stage.scheme._asdict())}


def _stages(history: Iterable[Any], methods: Any = None, schemes: Any = None) -> list[Stage]:
    entries = [checked_steps(*entry) for entry in history]
    methods = [{}] * len(entries) if methods is None else methods
    schemes = [{}] * len(entries) if schemes is None else schemes
    return [
        Stage(entry, None if method is None else Method.read(method), Scheme.read(scheme, entry[1]))
        for entry, method, scheme in zip(entries, methods, schemes, strict=True)
    ]


def read_runs(state_dict: Mapping[str, Any]) -> Runs:
    """The steps in the state of one of fastdp's accountants, or of Opacus's."""
    try:
        if "version" not in state_dict:
            stages = _stages(state_dict["history"])
            history = [stage.entry for stage in stages]
            return {hashlib.sha256(repr(history).encode()).hexdigest(): stages}
        if (version := state_dict["version"]) in (_PLAIN_VERSION, _VERSION):
            runs = {}
            for run, history in state_dict["runs"].items():
                schemes = list(state_dict["schemes"][run]) if version == _VERSION else None
                runs[str(run)] = _stages(history, state_dict.get("methods", {}).get(run), schemes)
            return runs
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise ValueError(f"The accountant's state is damaged: {error!r}") from error
    raise ValueError(f"The accountant's state has version {version!r}, which needs a newer fastdp")
