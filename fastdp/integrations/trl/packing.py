"""Packs the records of one physical batch into rows, after they have been drawn."""

import dataclasses
import heapq
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from fastdp.errors import FastDPError
from fastdp.integrations.huggingface.task_losses import IGNORED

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
    # It sorts the records, but by `OWNERS` their losses come out in the order given.
    names_its_records: ClassVar[bool] = True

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
        labelled = owners[batch["labels"] != IGNORED]
        return batch | {LABEL_COUNTS: torch.bincount(labelled, minlength=len(records))}

    @staticmethod
    def _joined(row: list[_Piece]) -> dict[str, list[int]]:
        return {
            "input_ids": [token for piece in row for token in piece.ids],
            "labels": [label for piece in row for label in piece.labels],
            "seq_lengths": [len(piece.ids) for piece in row],
        }


@torch.no_grad()
def check_kept_apart(
    packer: Packer, logits_of: Callable[[Any], Tensor], vocabulary: int, *, has_16_bits: bool
) -> None:
    """Refuses a model in which a record's logits depend on the record that it shares a row with.

    No gradient shows that, if it happens ahead of the first trainable layer.
    """
    length = max(min((packer.length or 16) // 2, 8), 1)
    generator = torch.Generator().manual_seed(0)
    a, b, c = torch.randint(min(vocabulary, 1000), (3, length), generator=generator)

    def logits(*records: Tensor) -> Tensor:
        found = logits_of(packer([{"input_ids": ids} for ids in records])).flatten(0, 1)
        return found[: len(records) * length].float().log_softmax(-1).view(len(records), -1)

    first, second = logits(a, b)
    (other, beside_other), before_other = logits(c, b), logits(a, c)[0]
    # Another shape may be rounded in another way, but the same one hardly is.
    same_shape, other_shape = (0.02, 0.3) if has_16_bits else (1e-3, 1e-3)
    changes = (second - beside_other, first - before_other, second - logits(b)[0])
    for change, tolerance in zip(changes, (same_shape, same_shape, other_shape), strict=True):
        if change.norm() > tolerance * (first - other).norm():
            raise FastDPError(
                "The model does not keep packed records apart: one's logits change with the record "
                "that shares its row. Set packing=False and padding_free=False."
            )
