"""The distribution of any number of norms, in bounded memory."""

import math
from collections import Counter
from itertools import accumulate

import torch
from torch import Tensor

# Each bucket ends this much above its start: 231 buckets to a factor of ten.
GROWTH = 1.01
_LOG_GROWTH = math.log(GROWTH)


class Sketch:
    """Counts values in buckets (GROWTHᵏ⁻¹, GROWTHᵏ]. Zeros have a count of their own."""

    def __init__(self) -> None:
        self.count = self.zeros = 0
        # Of the positive values.
        self.least, self.greatest = math.inf, 0.0
        self._buckets: Counter[int] = Counter()

    def add(self, values: Tensor) -> None:
        """Counts `values`, which are finite and not negative."""
        positive = values[values > 0].cpu().double()
        self.count += len(values)
        self.zeros += len(values) - len(positive)
        if len(positive):
            self.least = min(self.least, positive.min().item())
            self.greatest = max(self.greatest, positive.max().item())
            self._buckets.update(torch.ceil(positive.log() / _LOG_GROWTH).long().tolist())

    def _ends(self) -> list[tuple[float, int]]:
        return [(min(GROWTH**k, self.greatest), n) for k, n in sorted(self._buckets.items())]

    def at_rank(self, rank: int) -> float:
        """The `rank`-th smallest value, from one, or up to a bucket's width more."""
        if rank <= self.zeros:
            return 0.0
        ends = self._ends()
        ranks = accumulate(n for _, n in ends)
        return next(end for (end, _), n in zip(ends, ranks, strict=True) if self.zeros + n >= rank)

    def quantile(self, q: float) -> float:
        if q == 0:
            return 0.0 if self.zeros else self.least
        return self.at_rank(max(1, math.ceil(round(q * self.count, 9))))

    def above(self, value: float) -> int:
        """How many values exceed `value`. The bucket that it falls in counts in full."""
        return sum(n for end, n in self._ends() if end > value)

    def histogram(self, bins: int) -> tuple[list[float], list[int]]:
        """The edges and counts of at most `bins` bins, of equal width on a log scale."""
        first, last = min(self._buckets), max(self._buckets)
        step = math.ceil((last - first + 1) / bins)
        counts = [0] * ((last - first) // step + 1)
        for k, n in self._buckets.items():
            counts[(k - first) // step] += n
        return [GROWTH ** (first - 1 + i * step) for i in range(len(counts) + 1)], counts
