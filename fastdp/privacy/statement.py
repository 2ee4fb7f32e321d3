"""The guarantee of a training run, as text and as JSON."""

import dataclasses
import importlib.metadata
import json
import math
import textwrap
import warnings
from collections.abc import Sequence
from typing import Any

from fastdp.errors import FastDPError
from fastdp.privacy.accountant import Accountant
from fastdp.privacy.arguments import probability
from fastdp.privacy.method import DISJOINT, POISSON, Method
from fastdp.privacy.stages import Stage

_FORMAT = 1
_ADD_OR_REMOVE, _ZERO_OUT = "add or remove one unit", "replace one unit by one with no gradient"
_CYCLIC, _TRUNCATED = "cyclic_poisson", "truncated_poisson"
_SAMPLING = {
    _CYCLIC: "cyclic Poisson: the steps draw from random groups of units, in turn",
    _TRUNCATED: "truncated Poisson: a draw that is too large is cut at random",
    POISSON: "Poisson: each step takes each unit independently",
    DISJOINT: "none: disjoint batches, with each epoch accounted as one step",
    None: "not on record, and accounted as Poisson",
}
_ACCOUNTANTS = {"pld": "privacy loss distribution (PLD)", "rdp": "Rényi divergences (RDP)"}
_COVERS = (
    "the weights and the optimizer's state after each step, and all that is computed from them"
)
_NOT_COVERED = (
    "Losses, metrics, gradient norms, batch sizes and running times, wherever they are logged.",
    "Any other use of the data: tuning, early stopping, choosing a checkpoint, other runs, and "
    "statistics or vocabularies made from it.",
    "Data that the initial weights were trained on.",
    "The sampling rate and the number of steps, which are taken to be public. By default both "
    "follow from the rough size of the dataset.",
    "Steps that a run took after its last checkpoint, if it was resumed.",
    "A loss that depends on other units in a way that fastdp cannot check, as through padding.",
    "Attacks on floating-point rounding, in the sums or in the noise.",
)
_SEVERAL_RECORDS = "A person with several records, who has only the weaker guarantee for groups."
_SEVERAL_IDS = "A person who has several ids, or who appears in the records of another unit."
_SEEDED = "Anyone who knows the seed of the noise. They can subtract it, and no guarantee is left."
_BY_HAND = "Steps that were added to the accountant by hand, unless they were for this same unit."
_SIZE = "The number of units in the dataset, which truncated sampling treats as public."
_UNREVIEWED = (
    "A flaw in the proof for correlated noise, which is experimental. That proof is fastdp's own, "
    "and is not peer reviewed."
)


def warn_of_large_delta(delta: float, units: int) -> None:
    """Warns of a δ that publishing one unit in full would satisfy."""
    if delta * units >= 1:
        warnings.warn(
            f"δ={delta:g} is not small against the number of units of privacy: it would allow one "
            "of them to be published in full. Choose a δ well below one over their number.",
            stacklevel=3,
        )


def _values(stages: list[dict[str, Any]], name: str) -> str:
    """A setting that may have changed in the course of training. It is empty if none had it."""
    numbers = [f"{number:.7g}" for number in sorted({stage[name] for stage in stages} - {None})]
    return f"from {numbers[0]} to {numbers[-1]}" if numbers[1:] else "".join(numbers)


def _described(stage: Stage) -> dict[str, Any]:
    entry, method, scheme = stage
    facts = entry._asdict() | (method or Method())._asdict() | scheme._asdict()
    del facts["unit"], facts["unit_column"], facts["segment"]
    if scheme.sampling_period is not None or scheme.max_batch_size is not None:
        facts["sampling"] = _TRUNCATED if scheme.sampling_period is None else _CYCLIC
    return facts | {"noise_correlation": scheme.noise_correlation or None}


def _rounded_up(epsilon: float) -> str:
    return f"{math.ceil(epsilon * 1000) / 1000:.3f}" if math.isfinite(epsilon) else "infinite"


def _versions(packages: Sequence[str]) -> dict[str, str]:
    from fastdp import __version__

    names = ("torch", "dp-accounting", *packages)
    return {"fastdp": __version__} | {name: importlib.metadata.version(name) for name in names}


@dataclasses.dataclass(frozen=True)
class PrivacyStatement:
    """What a run guarantees. `str()` gives the text. It holds nothing that depends on the data."""

    epsilon: float
    delta: float
    _unit: Method
    _has_steps_by_hand: bool
    _stages: list[dict[str, Any]]
    _accountant: str
    _versions: dict[str, str]

    @classmethod
    def of(
        cls, accountant: Accountant, delta: float, packages: Sequence[str] = ()
    ) -> "PrivacyStatement":
        """The statement for all that `accountant` holds, with the versions of `packages` too."""
        delta, stages = probability("delta", delta), accountant.__fastdp_stages__
        methods = [stage.method for stage in stages if stage.method is not None] or [Method()]
        if len({method.unit_in_words for method in methods}) > 1:
            raise FastDPError(
                "The accountant holds steps for different units of privacy, so its ε holds for "
                "none of them. Keep one accountant for each privacy_unit."
            )
        kind = "rdp" if accountant.mechanism() == "rdp" else "pld"
        unit = Method(unit=methods[0].unit, unit_column=methods[0].unit_column)
        epsilon, described = float(accountant.get_epsilon(delta)), list(map(_described, stages))
        by_hand = any(stage.method is None for stage in stages)
        return cls(epsilon, delta, unit, by_hand, described, kind, _versions(packages))

    def to_dict(self) -> dict[str, Any]:
        """The statement as plain values. An infinite ε is None."""
        stages = self._stages
        is_zero_out = any(stage["sampling"] in (DISJOINT, _TRUNCATED) for stage in stages)
        if_set = {"seeded": _SEEDED, "dataset_size": _SIZE, "noise_correlation": _UNREVIEWED}
        gaps = [gap for name, gap in if_set.items() if any(stage[name] for stage in stages)]
        gaps += [_BY_HAND] * self._has_steps_by_hand
        gaps.append(_SEVERAL_RECORDS if self._unit.unit == "record" else _SEVERAL_IDS)
        return {
            "format": _FORMAT,
            "epsilon": self.epsilon if math.isfinite(self.epsilon) else None,
            "delta": self.delta,
            "unit": self._unit.unit_in_words if stages else "any: no step has been taken",
            "neighbouring_relation": _ZERO_OUT if is_zero_out else _ADD_OR_REMOVE,
            "steps": sum(stage["steps"] for stage in stages),
            "stages": [dict(stage) for stage in stages],
            "accountant": self._accountant,
            "versions": dict(self._versions),
            "covers": _COVERS,
            "not_covered": [*gaps, *_NOT_COVERED],
        }

    def to_json(self) -> str:
        return json.dumps(self.to_dict(), indent=2, allow_nan=False)

    def _settings(self) -> dict[str, str]:
        stages = self._stages
        capped = stages if all(stage["max_records_per_unit"] for stage in stages) else []
        rows = {
            "Sampling": "; ".join(dict.fromkeys(_SAMPLING[stage["sampling"]] for stage in stages)),
            "Sampling rate": _values(stages, "sample_rate"),
            "Groups": _values(stages, "sampling_period"),
            "Units on a rank": _values(stages, "dataset_size"),
            "Most units in its draw": _values(stages, "max_batch_size"),
            "Most records of a unit": _values(capped, "max_records_per_unit"),
            "Clipping": "; ".join(
                dict.fromkeys(one["clipping"] or "not on record" for one in stages)
            ),
            "Clipping bound C": _values(stages, "max_grad_norm"),
            "Noise multiplier σ": _values(stages, "noise_multiplier"),
            "Noise correlation λ": _values(stages, "noise_correlation"),
        }
        return {name: value for name, value in rows.items() if value}

    def __str__(self) -> str:
        facts = self.to_dict()
        rows = {
            "Epsilon (ε)": _rounded_up(self.epsilon),
            "Delta (δ)": repr(self.delta),
            "Unit of privacy": facts["unit"],
            "Neighbouring datasets": facts["neighbouring_relation"],
            "Steps": str(facts["steps"]),
            **self._settings(),
            "Accountant": f"{_ACCOUNTANTS[self._accountant]}, by dp-accounting",
            "Versions": ", ".join(map(" ".join, self._versions.items())),
        }
        verdict = f"The (ε, δ) guarantee of DP-SGD below covers {_COVERS}."
        if not math.isfinite(self.epsilon):
            verdict = "This training is not private: it had no noise, or too little to account."
        width = max(map(len, rows)) + 2
        gaps = (
            textwrap.fill(f"- {gap}", 88, subsequent_indent="  ") for gap in facts["not_covered"]
        )
        return "\n".join(
            [
                textwrap.fill(verdict, 88),
                "",
                *(f"{name + ':':{width}}{value}" for name, value in rows.items()),
                "",
                "It does not cover:",
                *gaps,
            ]
        )
