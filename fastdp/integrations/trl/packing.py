"""Packs the records of one physical batch into rows, after they have been drawn."""

import dataclasses
import heapq
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

# The keys that packing adds to a batch: each token's record, and each record's count of labels.
OWNERS, LABEL_COUNTS = "owners", "label_counts"


class _Piece(NamedTuple):
    """Tokens of one record that attend to each other."""

    record: int
    ids: list[int]
    labels: list[int]


def _in_rows(pieces: list[_Piece], length: int) -> list[list[_Piece]]:
    """The fewest rows of `length` that it finds, about equally full, so that little is padding."""
    longest_first = sorted(pieces, key=lambda piece: -len(piece.ids))
    count = max(math.ceil(sum(len(piece.ids) for piece in pieces) / length), 1)
    while True:
        rows: list[list[_Piece]] = [[] for _ in range(count)]
        filled = [(0, row) for row in range(count)]
        for piece in longest_first:
            used, row = filled[0]
            rows[row].append(piece)
            heapq.heapreplace(filled, (used + len(piece.ids), row))
        if max(filled)[0] <= length:
            return rows
        count += 1


@dataclasses.dataclass
class Packer:
    """A collate function for records that share rows.

    Attributes:
        collate: TRL's, which takes rows that are packed already.
        length: Of a row. A longer record is split. None puts all records whole into one row.
        is_flat: Whether the rows are joined into one.
    """

    collate: Callable[[Any], dict[str, Any]]
    length: int | None
    is_flat: bool

    def rows_taken(self, tokens: int) -> float:
        """The share of rows that a record takes, beside others of its length."""
        assert self.length is not None
        whole, rest = divmod(tokens, self.length)
        return whole + (1 / (self.length // rest) if rest else 0)

    def __call__(self, records: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
        pieces = []
        for number, record in enumerate(records):
            ids = torch.as_tensor(record["input_ids"]).tolist()
            labels = torch.as_tensor(record.get("labels", ids)).tolist()
            step = self.length or max(len(ids), 1)
            starts = range(0, len(ids), step)
            pieces += [_Piece(number, ids[i : i + step], labels[i : i + step]) for i in starts]
        rows = [pieces] if self.is_flat or self.length is None else _in_rows(pieces, self.length)
        batch = self.collate([self._joined(row) for row in rows])
        owners = batch[OWNERS] = torch.empty_like(batch["input_ids"])
        for own, row in zip(owners, rows, strict=True):
            tokens = [piece.record for piece in row for _ in piece.ids]
            own[:] = torch.tensor(tokens + tokens[-1:] * (len(own) - len(tokens)))
        labelled = owners[batch["labels"] != -100]
        return batch | {LABEL_COUNTS: torch.bincount(labelled, minlength=len(records))}

    @staticmethod
    def _joined(row: list[_Piece]) -> dict[str, list[int]]:
        return {
            "input_ids": [token for piece in row for token in piece.ids],
            "labels": [label for piece in row for label in piece.labels],
            "seq_lengths": [len(piece.ids) for piece in row],
        }
