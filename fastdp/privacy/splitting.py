"""Splits draws into physical batches, of which an epoch has a known number if it is asked for."""

import math
from collections.abc import Iterator

import numpy as np
from torch.utils.data import Sampler

from fastdp.privacy.sampling import NotingSampler

# The chance, for each draw, that the rest of an epoch needs more batches than it has been left.
_OVERRUN = 1e-6


class _Allowance:
    """How many physical batches some draws need at most, but for a chance of `_OVERRUN`."""

    def __init__(self, records: int, rate: float, limit: int) -> None:
        from scipy.stats import binom

        size = binom(records, rate)
        parts = np.arange(int(size.ppf(1e-15)) // limit, int(size.isf(1e-15)) // limit + 2)
        chances = np.diff(size.cdf(parts * limit), prepend=0.0)
        parts = parts.clip(min=1)
        self._mean = float(chances @ parts)
        self._variance = float(chances @ (parts - self._mean) ** 2)
        # A draw with more parts than this is rare enough to be left to the chance of an overrun.
        self._most = max(1, math.ceil(size.isf(_OVERRUN) / limit))

    def __call__(self, draws: int) -> int:
        # By Bernstein's inequality.
        log, reach = -math.log(_OVERRUN), max(self._most - self._mean, 0) / 3
        excess = log * reach + math.sqrt((log * reach) ** 2 + 2 * log * draws * self._variance)
        return min(math.ceil(draws * self._mean + excess), draws * self._most)


class SplittingSampler(Sampler[list[int]]):
    """The draws of `source` as physical batches of at most `limit` rows; with `pad`, exactly that.

    A draw takes as few as it can, so their number is random. But a trainer that has asked for `len`
    stops there. So `len` leaves room for large draws, and from then on draws are split further to
    use that room up.
    """

    def __init__(self, source: NotingSampler, limit: int, pad: bool) -> None:
        self.source, self.limit, self.pad = source, limit, pad
        self._allowance: _Allowance | None = None

    def __len__(self) -> int:
        source, rate = self.source, self.source.sample_rate
        if self._allowance is None:
            if rate is None:
                # One rank may hold all of a batch.
                self._allowance = _Allowance(int(source.mean_batch_size), 1.0, self.limit)
            else:
                records = math.ceil(source.num_samples / source.ranks.size)
                self._allowance = _Allowance(records, rate, self.limit)
        return self._allowance(len(source))

    def __iter__(self) -> Iterator[list[int]]:
        made = 0

        def parts(step: int, rows: int) -> int:
            nonlocal made
            count = max(math.ceil(rows / self.limit), 1)
            if self._allowance is not None:
                spare = len(self) - made - self._allowance(len(self.source) - step - 1)
                # Few models take an empty batch, so none is made just to fill the epoch.
                count = max(count, spare if self.pad else min(spare, rows))
            made += count
            return count

        return self.source.physical_batches(parts, self.limit if self.pad else None)
