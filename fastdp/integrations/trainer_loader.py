"""Poisson draws as the physical batches of a trainer that accumulates a fixed number of them."""

import itertools
import math
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from torch.utils.data import DataLoader, Dataset, Sampler

from fastdp.diagnostics.verify.collation import widths
from fastdp.errors import FastDPError
from fastdp.privacy.draws import Draw, spans
from fastdp.privacy.loader import PoissonLoader
from fastdp.privacy.records import count_records
from fastdp.privacy.units import Units

# From a draw's number in the epoch and the draw, the ends of its physical batches.
Split = Callable[[int, Draw], list[int]]


class Part(NamedTuple):
    """One physical batch. With no `rows`, the batch is a stand-in that must get no backward."""

    indices: Sequence[int]
    draw_rows: int
    ends_draw: bool
    widths: Sequence[int] = ()  # The sizes that its tensors were padded to.

    @property
    def rows(self) -> int:
        return len(self.indices)

    def check_losses(self, losses: int) -> None:
        if losses != self.rows:
            raise FastDPError(
                f"A batch of {self.rows} records gave {losses} losses. Each record needs exactly "
                "one, so records cannot be packed together, repeated or dropped."
            )


class _PartSampler(Sampler[list[int]]):
    """Splits draws, and notes each part. It runs in the training process, and in order."""

    def __init__(self, draws: Any, split: Split) -> None:
        self._draws, self._split = draws, split
        draws.is_split_in_order = True
        self.waiting: deque[Part] = deque()

    def __iter__(self) -> Iterator[list[int]]:
        waiting = self.waiting
        for number, draw in enumerate(self._draws):
            parts = spans(self._split(number, self._draws.with_bounds(draw)))
            for place, (start, stop) in enumerate(parts, 1):
                indices = draw[start:stop]
                waiting.append(Part(indices, len(draw), place == len(parts)))
                # Few collate functions and models take zero rows.
                yield indices or [0]


class PartLoader:
    """Yields the physical batches of one Poisson draw after another.

    It is no `DataLoader`, so that no trainer rebuilds or shards it.

    Args:
        dataset: The records.
        batch_size: The expected units in a draw over all ranks, which is the divisor.
        accumulation: The batches that the trainer counts for each step.
        split: Splits each draw.
        sample_rate: By default, one over the steps in an ordinary epoch.
        units: The units of privacy, unless each record is one.
        settings: `DataLoader`'s.
    """

    def __init__(
        self,
        dataset: Dataset,
        batch_size: int,
        accumulation: int,
        split: Split,
        sample_rate: float | None,
        units: Units | None,
        settings: dict[str, Any],
    ) -> None:
        self.unit_count = count_records(dataset) if units is None else len(units)
        if sample_rate is None:
            sample_rate = 1 / math.ceil(self.unit_count / batch_size)
        self.draws = PoissonLoader(dataset, sample_rate=sample_rate, privacy_unit=units, **settings)
        self.dataset, self.expected_batch_size = dataset, batch_size
        self.accumulation = accumulation
        self.source: Any = self.draws.batch_sampler
        self._sampler = _PartSampler(self.source, split)
        self._loader = DataLoader(dataset, batch_sampler=self._sampler, **settings)
        self.collate_fn = self._loader.collate_fn
        # Describes the batch that was yielded last.
        self.part = Part((), 0, True)

    def __len__(self) -> int:
        return len(self.draws) * self.accumulation

    def __iter__(self) -> Iterator[Any]:
        waiting = self._sampler.waiting = deque()
        for batch in self._loader:
            self.part = waiting.popleft()._replace(widths=widths(batch))
            yield batch

    def single_records(self, count: int) -> Iterator[Any]:
        """The first records, each as a batch of its own."""
        loader = DataLoader(self.dataset, batch_size=1, collate_fn=self.collate_fn)
        yield from itertools.islice(loader, count)
