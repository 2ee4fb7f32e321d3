"""Keeps the collectives of a sharded model in step, whatever each rank's data has it do.

Ranks differ in their physical batches and probe passes, and a pruned pass skips layers. So before
each collective they tell each other what they need, and all of them take part in what any needs.
A rank that needs nothing more goes on serving the others.
"""

from collections.abc import Callable

from fastdp._distributed.collectives import Ranks
from fastdp.errors import FastDPError

# Only the most urgent kind is served. A rank that takes in sums is thus always within a backward
# call or a step, where nothing clears them or sets them aside.
FAILED, GATHER, REDUCE, END_OF_BACKWARD, STEP = range(5)


class OtherRankFailed(FastDPError):
    """Raised when another rank's backward failed. All ranks then stop at the same point."""


class CollectiveOrder:
    """Has all ranks run the same collectives in the same order.

    `gather` and `reduce` take this rank's part in a collective for the FSDP unit of that number.
    """

    def __init__(
        self, ranks: Ranks, gather: Callable[[int], None], reduce: Callable[[int], None]
    ) -> None:
        self._ranks, self._serve = ranks, {GATHER: gather, REDUCE: reduce}

    def wait_for(self, kind: int, unit: int = -1, own: Callable[[], None] | None = None) -> None:
        """Serves the others until `kind` is due, then runs `own` in place of serving `unit`."""
        while True:
            needs = self._ranks.exchange((kind, unit))
            due = int(min(need[0] for need in needs))
            if due == FAILED and kind != FAILED:
                rank = self._ranks.members[[need[0] for need in needs].index(FAILED)]
                raise OtherRankFailed(
                    f"The backward of rank {rank} failed or was refused, and its error says why. "
                    "To go on, call zero_grad() on every rank."
                )
            if due in self._serve:
                for wanted in sorted({int(need[1]) for need in needs if need[0] == due}):
                    if own is not None and (due, wanted) == (kind, unit):
                        own()
                    else:
                        self._serve[due](wanted)
            if due == kind:
                return
