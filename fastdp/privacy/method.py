"""How steps were taken. An accountant keeps this with them, for the privacy statement."""

from collections.abc import Mapping
from typing import Any, NamedTuple

POISSON, DISJOINT = "poisson", "disjoint"


class Method(NamedTuple):
    """Public constants of a step. None stands for what does not apply, or is not on record."""

    sampling: str | None = None
    # "record", or "group" for all the records with one id.
    unit: str = "record"
    unit_column: str | None = None
    max_records_per_unit: int | None = None
    clipping: str | None = None
    # None for an adaptive bound too, which follows the data.
    max_grad_norm: float | None = None
    seeded: bool | None = None

    @classmethod
    def read(cls, saved: Mapping[str, Any]) -> "Method":
        """Raises `TypeError` unless it is what `_asdict` gave."""
        method = cls(**saved)
        for name, value in method._asdict().items():
            if not isinstance(value, cls.__annotations__[name]):
                raise TypeError(f"{name} is {value!r}")
        return method

    @property
    def unit_in_words(self) -> str:
        if self.unit == "record":
            return "one record"
        shared = "id" if self.unit_column is None else f"value of {self.unit_column!r}"
        return f"all records with one {shared}"
