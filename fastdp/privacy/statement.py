"""The guarantee of a training run, as text and as JSON."""

import dataclasses
import importlib.metadata
import json
import math
import textwrap
import warnings
from collections.abc import Iterable, Sequence
from typing import Any

from fastdp.errors import FastDPError
from fastdp.privacy.accountant import Accountant, Stage, probability
from fastdp.privacy.method import DISJOINT, POISSON, Method

_FORMAT = 1
_ADD_OR_REMOVE, _ZERO_OUT = "add or remove one unit", "replace one unit by one with no gradient"
_SAMPLING = {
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


def warn_of_large_delta(delta: float, units: int) -> None:
    """Warns of a δ that publishing one unit in full would satisfy."""
    if delta * units >= 1:
        warnings.warn(
            f"δ={delta:g} is not small against the number of units of privacy: it would allow one "
            "of them to be published in full. Choose a δ well below one over their number.",
            stacklevel=3,
        )


def _values(values: Iterable[Any]) -> str:
    """A setting that may have changed in the course of training."""
    numbers = sorted(set(values))
    return f"{numbers[0]:g}" if len(numbers) == 1 else f"from {numbers[0]:g} to {numbers[-1]:g}"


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
    _stages: tuple[Stage, ...]
    _accountant: str
    _versions: dict[str, str]

    @classmethod
    def of(
        cls, accountant: Accountant, delta: float, packages: Sequence[str] = ()
    ) -> "PrivacyStatement":
        """The statement for all that `accountant` holds, with the versions of `packages` too."""
        delta, stages = probability("delta", delta), tuple(accountant.__fastdp_stages__)
        if len({method.unit_in_words for _, method in stages if method is not None}) > 1:
            raise FastDPError(
                "The accountant holds steps for different units of privacy, so its ε holds for "
                "none of them. Keep one accountant for each privacy_unit."
            )
        kind = "rdp" if accountant.mechanism() == "rdp" else "pld"
        return cls(float(accountant.get_epsilon(delta)), delta, stages, kind, _versions(packages))

    @property
    def _methods(self) -> list[Method]:
        return [method for _, method in self._stages if method is not None] or [Method()]

    def to_dict(self) -> dict[str, Any]:
        """The statement as plain values. An infinite ε is None."""
        methods = self._methods
        is_zero_out = any(method.sampling == DISJOINT for method in methods)
        gaps = [_SEVERAL_RECORDS if methods[0].unit == "record" else _SEVERAL_IDS, *_NOT_COVERED]
        gaps[:0] = [_BY_HAND] * any(method is None for _, method in self._stages)
        return {
            "format": _FORMAT,
            "epsilon": self.epsilon if math.isfinite(self.epsilon) else None,
            "delta": self.delta,
            "unit": methods[0].unit_in_words if self._stages else "any: no step has been taken",
            "neighbouring_relation": _ZERO_OUT if is_zero_out else _ADD_OR_REMOVE,
            "steps": sum(entry.steps for entry, _ in self._stages),
            "stages": [self._stage(*stage) for stage in self._stages],
            "accountant": self._accountant,
            "versions": dict(self._versions),
            "covers": _COVERS,
            "not_covered": [_SEEDED] * any(method.seeded for method in methods) + gaps,
        }

    def to_json(self) -> str:
        return json.dumps(self.to_dict(), indent=2, allow_nan=False)

    @staticmethod
    def _stage(entry: Any, method: Method | None) -> dict[str, Any]:
        settings = (method or Method())._asdict()
        del settings["unit"], settings["unit_column"]
        return entry._asdict() | settings

    def _settings(self) -> dict[str, str]:
        entries, methods = [entry for entry, _ in self._stages], self._methods
        bounds = [method.max_grad_norm for method in methods if method.max_grad_norm is not None]
        kinds = dict.fromkeys(method.clipping or "not on record" for method in methods)
        caps = [method.max_records_per_unit for method in methods if method.max_records_per_unit]
        rows = {
            "Sampling": "; ".join(dict.fromkeys(_SAMPLING[method.sampling] for method in methods)),
            "Sampling rate": _values(entry.sample_rate for entry in entries),
            "Records of a unit": len(caps) == len(self._stages)
            and f"at most {_values(caps)} in a step",
            "Clipping": "; ".join(kinds),
            "Clipping bound C": bounds and _values(bounds),
            "Noise multiplier σ": _values(entry.noise_multiplier for entry in entries),
        }
        return {name: str(value) for name, value in rows.items() if value}

    def __str__(self) -> str:
        facts = self.to_dict()
        rows = {
            "Epsilon (ε)": _rounded_up(self.epsilon),
            "Delta (δ)": repr(self.delta),
            "Unit of privacy": facts["unit"],
            "Neighbouring datasets": facts["neighbouring_relation"],
            "Steps": str(facts["steps"]),
            **(self._settings() if self._stages else {}),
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
