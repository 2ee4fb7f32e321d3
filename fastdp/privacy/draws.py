"""One rank's part of a draw, and the ways to split it into physical batches."""

import bisect
import itertools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple


class Draw(NamedTuple):
    """The methods return the ends of the physical batches, of which there is one at least."""

    indices: list[int]
    # Where the records of each unit start, and where the last ones end. None if each is a unit.
    bounds: tuple[int, ...] | None = None

    def in_parts(self, parts: int) -> list[int]:
        """That many batches of whole units, as even as they can be. Some may be empty."""
        size, parts = len(self.indices), max(parts, 1)
        ends = [size * (part + 1) // parts for part in range(parts)]
        if (bounds := self.bounds) is None:
            return ends
        return [bounds[bisect.bisect_left(bounds, end)] for end in ends]

    def within(self, limit: float, cost: Callable[[int], float] | None = None) -> list[int]:
        """Batches whose records cost `limit` at most, at one each by default.

        A unit is split only if it does not fit alone. Its parts then share no batch with others.
        """
        if cost is None and self.bounds is None:
            return self.in_parts(math.ceil(len(self.indices) / limit))
        costs = [1.0] * len(self.indices) if cost is None else list(map(cost, self.indices))
        ends, used = [], 0.0
        for start, stop in itertools.pairwise(self.bounds or range(len(costs) + 1)):
            own = math.fsum(costs[start:stop])
            if start and used + own > limit:
                ends.append(start)
                used = 0.0
            if own > limit and stop - start > 1:
                inner = Draw(list(range(start, stop))).within(limit, costs.__getitem__)
                ends += [start + end for end in inner[:-1]]
            used += own
        return [*ends, len(costs)]


def spans(ends: Sequence[int]) -> list[tuple[int, int]]:
    """The start and the end of each physical batch."""
    return list(itertools.pairwise([0, *ends]))
