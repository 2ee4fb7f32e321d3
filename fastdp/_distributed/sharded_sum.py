"""The clipped sums of a sharded model: whole for a moment, then added to each rank's shard."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from fastdp._distributed.collectives import Ranks
from fastdp._engine.clipped_sum import ClippedSum
from fastdp._engine.parameters import GradStamp, ShardedSlot, Slot
from fastdp.kernels.numerics import wide


def _shard_shape(slot: ShardedSlot, ranks: int) -> torch.Size:
    """The shape of the first shard. The last ones may be shorter."""
    shape = list(slot.stored.shape)
    shape[slot.axis] = -(-shape[slot.axis] // ranks)
    return torch.Size(shape)


def _deal(total: Tensor, axis: int, rows: Tensor) -> None:
    """Copies shard r of `total` into `rows[r]`."""
    total, rows = total.movedim(axis, 0), rows.movedim(axis + 1, 1)
    length = rows.shape[1]
    full, rest = divmod(len(total), length)
    rows[:full].copy_(total[: full * length].unflatten(0, (full, length)))
    if rest:
        rows[full, :rest].copy_(total[full * length :])


class ShardedSum(ClippedSum):
    """A clipped sum whose `.grad` holds only this rank's shard, of the samples of all ranks."""

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        # The full-size sums of this rank's samples that wait for their unit to be reduced.
        self.pending: dict[Slot, Tensor] = {}
        # How many reductions a `.grad` holds, as long as it has not been cleared.
        self._reductions: dict[Slot, tuple[GradStamp, int]] = {}

    def _so_far(self, slot: Slot) -> Tensor | None:
        return self.pending.get(slot) if isinstance(slot, ShardedSlot) else self.total(slot)

    def _set(self, totals: Mapping[Slot, Tensor], *, final: bool = False) -> None:
        sharded = {slot: total for slot, total in totals.items() if isinstance(slot, ShardedSlot)}
        self.pending.update(sharded.items())
        self.publish({slot: totals[slot] for slot in totals if slot not in sharded}, final=final)

    def reduce(self, slots: Sequence[ShardedSlot], ranks: Ranks) -> None:
        """Adds all ranks' pending sums to their shards, by a reduce-scatter in at least fp32.

        A rank with nothing pending adds zeros.
        """
        slots = [slot for slot in slots if slot.stored.requires_grad and slot.stored.numel()]
        if not slots:
            return
        shapes = [_shard_shape(slot, ranks.size) for slot in slots]
        sizes = [shape.numel() for shape in shapes]
        device, dtype = slots[0].parameter.device, wide(slots[0].stored.dtype)
        rows = torch.zeros(ranks.size, sum(sizes), device=device, dtype=dtype)
        for slot, shape, part in zip(slots, shapes, rows.split(sizes, 1), strict=True):
            if slot in self.pending:
                _deal(self.pending.pop(slot), slot.axis, part.unflatten(1, shape))
        parts = ranks.own_row_of_sum(rows).split(sizes)
        for slot, shape, part in zip(slots, shapes, parts, strict=True):
            local = slot.local
            part = part.view(shape).narrow(slot.axis, 0, local.shape[slot.axis]).to(local.device)
            (earlier,), total = self.reductions([slot]), self.total(slot)
            self.publish({slot: part.clone() if total is None else total.add_(part)})
            grad = slot.stored.grad
            assert grad is not None
            self._reductions[slot] = GradStamp(grad), earlier + 1

    def reductions(self, slots: Iterable[Slot]) -> list[int]:
        """How many reductions each `.grad` holds. Ranks differ if only some have cleared it."""
        seen = ((slot.stored.grad, self._reductions.get(slot)) for slot in slots)
        return [known[1] if known and known[0].matches(grad) else 0 for grad, known in seen]
