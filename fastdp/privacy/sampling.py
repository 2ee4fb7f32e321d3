"""Batch samplers that keep note of what they drew, so that each step can be tied to one draw.

The notes are made where the indices are drawn. That is in the training process and in order,
however far workers or a trainer read ahead, and also if a trainer rebuilds the loader.
"""

import dataclasses
import itertools
import math
import os
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from torch.utils.data import (
    BatchSampler,
    DistributedSampler,
    RandomSampler,
    Sampler,
    SequentialSampler,
)

from fastdp._distributed.collectives import ALONE, Ranks
from fastdp.errors import FastDPError
from fastdp.privacy.arguments import count, probability
from fastdp.privacy.draws import Draw, spans
from fastdp.privacy.method import DISJOINT, POISSON, Method
from fastdp.privacy.scheme import PLAIN, Scheme
from fastdp.privacy.units import Units


@dataclasses.dataclass(eq=False, frozen=True, slots=True)
class PhysicalBatch:
    """A draw, or a part of one. Its first `samples` rows are records and the rest is padding."""

    number: int
    rows: int
    samples: int
    padded: bool
    ends_draw: bool
    # Its place in the draw, and that draw's `bounds`.
    start: int = 0
    bounds: tuple[int, ...] | None = None
    # The group that it was drawn from, under a sampling period.
    group: int = 0


@dataclasses.dataclass(eq=False)
class Epoch:
    """One iteration over a sampler."""

    # The ranks that the records are dealt to.
    ranks: Ranks = ALONE
    scheme: Scheme = PLAIN
    # Drawn and not yet stepped on, oldest first.
    waiting: deque[PhysicalBatch] = dataclasses.field(default_factory=deque)
    # How many batches have reached the training loop; None under a loader that does not tell.
    delivered: int | None = None
    # The least σ that has been accounted for this epoch as a whole, where batches are disjoint.
    accounted_noise: float = math.inf
    # Set when a part of a draw was dropped, so that the rest must not be stepped on.
    abandoned: bool = False


class NotingSampler(Sampler[list[int]], ABC):
    """A batch sampler that notes each batch in its `epoch`, for the ledger to check steps against.

    Among several ranks, unit i belongs to rank i mod their number, and only that rank draws it.
    """

    # Both count units, over all ranks.
    num_samples: int
    mean_batch_size: float
    # None if each record is a unit.
    units: Units | None = None
    # Whether the records are dealt out, and to which group if not to the default one.
    distributed = True
    process_group: Any = None
    # The batch size of the ordinary loader that this sampler stands in for.
    nominal_batch_size: int | None = None
    # The iteration that was last advanced.
    epoch: Epoch | None = None
    # Whether an empty draw comes as one row of padding.
    pad_empty = False
    # Under a sampling period, the group of the next epoch's first draw.
    next_group = 0
    # Whether a trainer gives backward each batch in parts, and those in their order.
    is_split_in_order = False
    # Called when a batch reaches the training loop.
    on_delivery: Callable[[], None] | None = None

    @property
    def sample_rate(self) -> float | None:
        """The rate of Poisson sampling, or None if the draws split the dataset instead."""
        return None

    @property
    def method(self) -> Method:
        """What is public about how it draws."""
        sampling = DISJOINT if self.sample_rate is None else POISSON
        if self.units is None:
            return Method(sampling)
        return Method(sampling, "group", self.units.name, self.units.max_records)

    @property
    def scheme(self) -> Scheme:
        """What the accountant needs to know of its draws, besides their rate."""
        return PLAIN

    @property
    def ranks(self) -> Ranks:
        """The ranks that share the records now. A trainer may start the process group late."""
        return Ranks.of(self.process_group) if self.distributed else ALONE

    @abstractmethod
    def draws(self) -> Iterator[list[int]]:
        """This rank's part of each draw."""

    @abstractmethod
    def __len__(self) -> int: ...

    def __iter__(self) -> Iterator[list[int]]:
        return self.physical_batches()

    def __getstate__(self) -> dict[str, Any]:
        """Leaves out the notes: a copy belongs to no optimizer or process group."""
        return {**vars(self), "epoch": None, "on_delivery": None, "process_group": None}

    def with_bounds(self, indices: list[int]) -> Draw:
        """A draw, with the places where its units' records start."""
        if self.units is None:
            return Draw(indices)
        return Draw(indices, tuple(itertools.accumulate(self.units.sizes_in(indices), initial=0)))

    def physical_batches(
        self, split: Callable[[int, Draw], list[int]] | None = None, padded_rows: int | None = None
    ) -> Iterator[list[int]]:
        """Splits each draw into batches, which end at `split(its number, the draw)`.

        With `padded_rows`, each is filled up to that many rows.
        """
        epoch, number, first = Epoch(self.ranks, self.scheme), 0, self.next_group
        period = epoch.scheme.sampling_period or 1
        for step, draw in enumerate(map(self.with_bounds, self.draws())):
            group = (first + step) % period
            if self.on_delivery is None:  # Otherwise a ledger moves it on, with each step.
                self.next_group = (group + 1) % period
            parts = spans(split(step, draw) if split else [len(draw.indices)])
            for place, (start, stop) in enumerate(parts, 1):
                indices, samples = draw.indices[start:stop], stop - start
                rows = padded_rows or max(samples, int(self.pad_empty))
                padded, is_last = padded_rows is not None or rows > samples, place == len(parts)
                epoch.waiting.append(
                    PhysicalBatch(number, rows, samples, padded, is_last, start, draw.bounds, group)
                )
                self.epoch, number = epoch, number + 1
                # A record of the batch itself cannot change what a collate function pads to.
                yield indices + (indices[:1] or [0]) * (rows - samples)


class PoissonSampler(NotingSampler):
    """Puts each record in each batch independently, with probability `sample_rate`.

    The randomness is the operating system's: no seed reaches it. An epoch has `steps` batches, by
    default `1 / sample_rate`, and some may be empty.

    Example:
        >>> from fastdp.privacy.sampling import PoissonSampler
        >>> list(PoissonSampler(num_samples=3, sample_rate=1.0, steps=2))
        [[0, 1, 2], [0, 1, 2]]
    """

    # Set by `restrict`.
    _period: int | None = None
    _max_batch_size: int | None = None
    _group_of: np.ndarray | None = None

    def __init__(self, num_samples: int, sample_rate: float, steps: int | None = None) -> None:
        self.num_samples = count("num_samples", num_samples)
        self._rate = probability("sample_rate", sample_rate, or_one=True)
        self.steps = count("steps", round(min(1 / self._rate, 2.0**63)) if steps is None else steps)
        self.mean_batch_size = self.num_samples * self._rate

    @property
    def sample_rate(self) -> float:
        """The rate. It is fixed, since batches that were read ahead are accounted by it."""
        return self._rate

    def __len__(self) -> int:
        return self.steps

    def restrict(self, sampling_period: int | None, max_batch_size: int | None) -> None:
        """For good, has the draws go through that many groups, or cuts them to that size."""
        given = {"sampling_period": sampling_period, "max_batch_size": max_batch_size}
        for (name, new), old in zip(
            given.items(), (self._period, self._max_batch_size), strict=True
        ):
            if None not in (old, new) and old != new:
                raise ValueError(f"{name}={new} differs from the loader's own, which is {old}")
        period = self._period if sampling_period is None else sampling_period
        limit = self._max_batch_size if max_batch_size is None else max_batch_size
        size = None if limit is None else self.num_samples
        checked = Scheme(0.0, period, None, limit, size).checked(self._rate)
        self._period, self._max_batch_size = checked.sampling_period, checked.max_batch_size
        if self._period is not None and self._group_of is None:
            self._group_of = _random_words(self.num_samples) % np.uint64(self._period)

    @property
    def scheme(self) -> Scheme:
        if self._max_batch_size is None:
            return Scheme(sampling_period=self._period)
        ranks = self.ranks.size
        if self._max_batch_size < ranks:
            raise ValueError(
                f"max_batch_size={self._max_batch_size} is for all {ranks} ranks together"
            )
        size = math.ceil(self.num_samples / ranks)
        return Scheme(max_batch_size=self._max_batch_size // ranks, dataset_size=size)

    def pools(self) -> tuple[list[Sequence[int]], float]:
        """The units that this rank's draws take from, in turn, and the rate at which they do."""
        ranks = self.ranks
        own = range(ranks.index, self.num_samples, ranks.size)
        if self._period is None or self._group_of is None:
            return [own], self._rate
        groups = self._group_of[own.start :: own.step].astype(np.int64)
        in_order = own.start + own.step * groups.argsort(kind="stable")
        ends = np.bincount(groups, minlength=self._period).cumsum()
        pools: Any = np.split(in_order, ends[:-1])
        return pools, min(self._rate * self._period, 1.0)

    def draws(self) -> Iterator[list[int]]:
        (pools, rate), first, scheme = self.pools(), self.next_group, self.scheme
        due = (pools[(first + step) % len(pools)] for step in range(self.steps))
        drawn = (self._draw(pool, rate, scheme) for pool in due)
        return drawn if self.units is None else map(self.units.records_of, drawn)

    @staticmethod
    def _draw(pool: Sequence[int], rate: float, scheme: Scheme) -> list[int]:
        # A rank with one unit fewer draws for an absent one, so that one ε holds for all ranks.
        places = _poisson_sample(scheme.dataset_size or len(pool), rate)
        if scheme.max_batch_size is not None and len(places) > scheme.max_batch_size:
            places = np.sort(places[_random_words(len(places)).argsort()[: scheme.max_batch_size]])
        places = places[places < len(pool)]
        if isinstance(pool, range):
            return (pool.start + pool.step * places).tolist()
        return np.asarray(pool)[places].tolist()


def _poisson_sample(size: int, rate: float) -> np.ndarray:
    """Picks numbers below `size` by the geometric gaps between them, at a cost that follows B."""
    if rate == 1:
        return np.arange(size)
    chunks, last = [], -1.0
    while last < size:
        uniform = ((_random_words(int(size * rate) + 16) >> np.uint64(11)) + 1.0) * 2.0**-53
        gaps = np.floor(np.log(uniform) / math.log1p(-rate)) + 1
        chunks.append(last + gaps.cumsum())
        last = chunks[-1][-1]
    chosen = np.concatenate(chunks)
    return chosen[chosen < size].astype(np.int64)


def _random_words(count: int) -> np.ndarray:
    return np.frombuffer(_entropy(8 * count), np.uint64)


def _entropy(size: int) -> bytes:
    return os.urandom(size)


def plain_batches(batch_sampler: object, records: int) -> BatchSampler:
    """Refuses all but torch's own batches, which hold each record once in an epoch."""
    sampler: Any = getattr(batch_sampler, "sampler", None)
    plain = type(sampler) in (SequentialSampler, RandomSampler)
    once = plain and not getattr(sampler, "replacement", False) and len(sampler) == records
    if type(batch_sampler) is BatchSampler and once:
        return batch_sampler
    if isinstance(sampler, DistributedSampler):
        raise FastDPError(
            "The loader draws by a DistributedSampler, but fastdp deals the records to the ranks "
            "itself. Give every rank DataLoader(dataset, batch_size=...), with the whole dataset "
            "and the batch size of all ranks together."
        )
    culprit = sampler if type(batch_sampler) is BatchSampler else batch_sampler
    cause = "has no batch_size" if culprit is None else f"draws by a {type(culprit).__name__}"
    raise FastDPError(
        f"The loader {cause}, so it is not known to take every record once in an epoch, and its "
        "sampling rate is unknown. Use DataLoader(dataset, batch_size=...), with a "
        "torch.utils.data.Subset for a part of the data and with any weights in the loss."
    )


class DisjointSampler(NotingSampler):
    """Torch's ordinary batches, shuffled or not. They earn no amplification."""

    def __init__(self, batches: BatchSampler, num_samples: int) -> None:
        self._batches, self.num_samples = batches, num_samples
        self.mean_batch_size = self.nominal_batch_size = batches.batch_size

    def __len__(self) -> int:
        return len(self._batches)

    def draws(self) -> Iterator[list[int]]:
        ranks = self.ranks
        return ([i for i in batch if i % ranks.size == ranks.index] for batch in self._batches)
