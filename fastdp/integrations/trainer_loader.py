"""Poisson draws as the physical batches of a trainer that accumulates a fixed number of them."""

import itertools
import math
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from torch.utils.data import DataLoader, Dataset, Sampler

from fastdp.diagnostics.verify.collation import widths
from fastdp.errors import FastDPError
from fastdp.privacy.loader import PoissonLoader
from fastdp.privacy.sampling import split_evenly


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

    def __init__(self, draws: Any, parts: Callable[[int, int], int]) -> None:
        self._draws, self._parts = draws, parts
        self.waiting: deque[Part] = deque()

    def __iter__(self) -> Iterator[list[int]]:
        waiting = self.waiting
        for number, draw in enumerate(self._draws):
            for indices, is_last in split_evenly(draw, self._parts(number, len(draw))):
                waiting.append(Part(indices, len(draw), is_last))
                # Few collate functions and models take zero rows.
                yield indices or [0]


class PartLoader:
    """Yields the physical batches of one Poisson draw after another.

    It is no `DataLoader`, so that no trainer rebuilds or shards it.

    Args:
        dataset: The records.
        batch_size: The expected size of a draw over all ranks, which is the divisor.
        accumulation: The batches that the trainer counts for each step.
        parts: From a draw's number in the epoch and its size, its number of physical batches.
        sample_rate: By default, one over the steps in an ordinary epoch.
        settings: `DataLoader`'s.
    """

    def __init__(
        self,
        dataset: Dataset,
        batch_size: int,
        accumulation: int,
        parts: Callable[[int, int], int],
        sample_rate: float | None,
        settings: dict[str, Any],
    ) -> None:
        if sample_rate is None:
            # PoissonLoader refuses a dataset with no length, or with no records.
            records = len(dataset) if hasattr(dataset, "__len__") else 0
            sample_rate = 1 / max(math.ceil(records / batch_size), 1)
        self.draws = PoissonLoader(dataset, sample_rate=sample_rate, **settings)
        self.dataset, self.expected_batch_size = dataset, batch_size
        self.accumulation = accumulation
        self._sampler = _PartSampler(self.draws.batch_sampler, parts)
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
        return itertools.islice(loader, count)
