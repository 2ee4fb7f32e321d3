"""Units of privacy that have several records each, such as users or patients."""

import itertools
import math
import random
import uuid
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from fastdp._distributed.collectives import digest
from fastdp.privacy.arguments import count
from fastdp.privacy.records import count_records

# The name of a column of the dataset, or the id of each record's unit.
PrivacyUnit = str | Iterable[Any]
_ID_TYPES = (str, bytes, int, float, uuid.UUID)


def _column(dataset: Any, name: str) -> list[Any]:
    def missing(where: str, names: Iterable[Any]) -> ValueError:
        return ValueError(
            f"privacy_unit names the column {name!r}, but {where} has only {list(names)}. Each "
            "record needs the id of its unit."
        )

    if hasattr(dataset, "column_names") and hasattr(dataset, "with_format"):
        # A Hugging Face dataset, whose column is read at once and without any transform.
        if name not in dataset.column_names:
            raise missing("the dataset", dataset.column_names)
        return dataset.with_format(None)[name][:]
    ids = []
    for index in range(len(dataset)):
        if not isinstance(record := dataset[index], Mapping):
            raise TypeError(
                f"privacy_unit names a column, but record {index} is a {type(record).__name__} "
                "and not a mapping. Give the id of each record's unit as a list instead."
            )
        if name not in record:
            raise missing(f"record {index}", record)
        ids.append(record[name])
    return ids


def _checked_id(value: Any, index: int) -> Any:
    value = value.item() if getattr(value, "ndim", None) == 0 else value
    is_blank = isinstance(value, str | bytes) and not value.strip()
    if value is None or is_blank or (isinstance(value, float) and math.isnan(value)):
        raise ValueError(
            f"Record {index} has no id for its privacy_unit. Give each record one, or leave out "
            "those whose unit is unknown."
        )
    if not isinstance(value, _ID_TYPES):
        raise TypeError(
            f"The privacy_unit of record {index} is a {type(value).__name__}. It must be a "
            "string, a number or a UUID."
        )
    return value


class Units:
    """The records of each unit. Units are numbered in the order of their first records.

    Attributes:
        name: The column that holds the ids, if they came from one.
        max_records: The most records of one unit in a draw, if there is a cap.
        digest: Equal in processes that put the same records together.
    """

    def __init__(self, dataset: Any, privacy_unit: PrivacyUnit, max_records: int | None) -> None:
        records, self.max_records = count_records(dataset), max_records and int(max_records)
        self.name = privacy_unit if isinstance(privacy_unit, str) else None
        if not isinstance(privacy_unit, Iterable) or isinstance(privacy_unit, Mapping | set):
            raise TypeError(
                "privacy_unit must be the name of a column, or a list with the id of each "
                f"record's unit, not {type(privacy_unit).__name__}"
            )
        given: Any = privacy_unit if self.name is None else _column(dataset, self.name)
        given = given.tolist() if hasattr(given, "tolist") else given
        ids = [_checked_id(value, index) for index, value in enumerate(given)]
        if len(ids) != records:
            raise ValueError(f"privacy_unit has {len(ids)} ids for {records} records")
        if len({float if isinstance(one, int | float) else type(one) for one in ids}) > 1:
            raise TypeError(
                "privacy_unit has ids of several types, so that one unit, such as 7 and '7', "
                "could count as two. Convert them all to one type."
            )
        numbers: dict[Any, int] = {}
        self._unit_of = [numbers.setdefault(one, len(numbers)) for one in ids]
        self._records: list[list[int]] = [[] for _ in numbers]
        for index, unit in enumerate(self._unit_of):
            self._records[unit].append(index)
        self.digest = digest((self._unit_of, self.max_records))

    @classmethod
    def of(
        cls, dataset: Any, privacy_unit: PrivacyUnit | None, max_records: int | None
    ) -> "Units | None":
        """Returns None where each record is a unit."""
        check_cap(privacy_unit, max_records)
        return None if privacy_unit is None else cls(dataset, privacy_unit, max_records)

    def __len__(self) -> int:
        return len(self._records)

    def sizes(self) -> list[int]:
        """How many records each unit has in a draw."""
        return [min(len(own), self.max_records or len(own)) for own in self._records]

    def records_of(self, units: Iterable[int]) -> list[int]:
        """Their records, unit after unit. Above the cap, they are a new random choice."""
        chance, cap = random.SystemRandom(), self.max_records
        every = map(self._records.__getitem__, units)
        chosen = (chance.sample(own, cap) if cap and len(own) > cap else own for own in every)
        return list(itertools.chain.from_iterable(chosen))

    def sizes_in(self, draw: Sequence[int]) -> list[int]:
        """How many records each unit of a draw has, in their order."""
        return [len(list(own)) for _, own in itertools.groupby(draw, self._unit_of.__getitem__)]


def check_cap(privacy_unit: PrivacyUnit | None, max_records: int | None) -> None:
    if max_records is not None:
        count("max_records_per_unit", max_records)
        if privacy_unit is None:
            raise ValueError("max_records_per_unit needs a privacy_unit")
