"""Splits draws into physical batches, of which an epoch has a known number if it is asked for."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from torch.utils.data import Sampler

from fastdp.privacy.draws import Draw
from fastdp.privacy.sampling import NotingSampler, PoissonSampler

# The chance, for each draw, that the rest of an epoch needs more batches than it has been left.
_OVERRUN = 1e-6


class _Allowance(NamedTuple):
    """How many physical batches some draws need at most, but for a chance of `_OVERRUN`."""

    # Of one draw's number of batches.
    mean: float
    variance: float
    most: float
    # The most by which one of the independent terms of that number exceeds its mean.
    reach: float

    @classmethod
    def of_records(cls, records: int, rate: float, limit: int) -> "_Allowance":
        from scipy.stats import binom

        size = binom(records, rate)
        parts = np.arange(int(size.ppf(1e-15)) // limit, int(size.isf(1e-15)) // limit + 2)
        chances = np.diff(size.cdf(parts * limit), prepend=0.0)
        parts = parts.clip(min=1)
        mean = float(chances @ parts)
        # A draw with more parts than this is rare enough to be left to the chance of an overrun.
        most = max(1, math.ceil(size.isf(_OVERRUN) / limit))
        return cls(mean, float(chances @ (parts - mean) ** 2), most, max(most - mean, 0))

    @classmethod
    def of_units(cls, sizes: list[int], rate: float, limit: int) -> "_Allowance":
        # Two batches in a row hold more than `limit`, unless a split unit has ended the first.
        shares = np.array(sizes) / limit
        parts = np.where(shares > 1, np.ceil(shares) + 1, 2 * shares)
        variance = rate * (1 - rate) * float(parts @ parts)
        return cls(1 + rate * parts.sum(), variance, 1 + parts.sum(), parts.max(initial=0))

    def __call__(self, draws: int) -> int:
        # By Bernstein's inequality.
        log, reach = -math.log(_OVERRUN), self.reach / 3
        excess = log * reach + math.sqrt((log * reach) ** 2 + 2 * log * draws * self.variance)
        return math.ceil(min(draws * self.mean + excess, draws * self.most))


def _largest_group(records: int, groups: int) -> int:
    """A size that no random group is likely to pass. Unlike the true one, all ranks share it."""
    from scipy.stats import binom

    return int(binom.isf(_OVERRUN / groups, records, 1 / groups))


class SplittingSampler(Sampler[list[int]]):
    """The draws of `source` as physical batches of at most `limit` rows; with `pad`, exactly that.

    A draw takes as few as it can, so their number is random. But a trainer that has asked for `len`
    stops there. So `len` leaves room for large draws, and from then on draws are split further to
    use that room up. Draws of units are not, so their epochs end before `len`.
    """

    def __init__(self, source: NotingSampler, limit: int, pad: bool) -> None:
        self.source, self.limit, self.pad = source, limit, pad
        self._allowance: _Allowance | None = None

    def __len__(self) -> int:
        source = self.source
        if self._allowance is None:
            if not isinstance(source, PoissonSampler):
                # One rank may hold all of a batch.
                self._allowance = _Allowance.of_records(
                    int(source.mean_batch_size), 1.0, self.limit
                )
            elif source.units is not None:
                (pools, rate), sizes = source.pools(), source.units.sizes()
                each = (
                    _Allowance.of_units([sizes[i] for i in one], rate, self.limit) for one in pools
                )
                self._allowance = _Allowance(*map(max, zip(*each, strict=True)))
            else:
                pools, rate = source.pools()
                records = math.ceil(source.num_samples / source.ranks.size)
                largest = _largest_group(records, len(pools))
                self._allowance = _Allowance.of_records(largest, rate, self.limit)
        return self._allowance(len(source))

    def __iter__(self) -> Iterator[list[int]]:
        made = 0

        def split(step: int, draw: Draw) -> list[int]:
            nonlocal made
            if draw.bounds is not None:
                return draw.within(self.limit)
            rows = len(draw.indices)
            count = max(math.ceil(rows / self.limit), 1)
            if self._allowance is not None:
                spare = len(self) - made - self._allowance(len(self.source) - step - 1)
                # Few models take an empty batch, so none is made just to fill the epoch.
                count = max(count, spare if self.pad else min(spare, rows))
            made += count
            return draw.in_parts(count)

        return self.source.physical_batches(split, self.limit if self.pad else None)
