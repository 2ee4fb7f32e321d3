"""The processes that train one model together, and the collectives that fastdp needs of them."""

import dataclasses
import hashlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from fastdp._engine.transfers import queued_to
from fastdp._torch_compat.distributed import exchange_device
from fastdp._torch_compat.runtime import without_torch_function
from fastdp._torch_compat.tensors import foreach_copy_

# Small sums travel together, in a copy of at most this many bytes.
_BUCKET_BYTES = 1 << 25


def has_process_group() -> bool:
    return dist.is_available() and dist.is_initialized()


def digest(value: object) -> int:
    """Hashes the `repr` of `value` to 48 bits, which `Ranks.exchange` carries exactly."""
    return int.from_bytes(hashlib.sha256(repr(value).encode()).digest()[:6], "big")


def check_group(group: Any) -> Any:
    if group is not None and not (dist.is_available() and isinstance(group, dist.ProcessGroup)):
        raise TypeError(
            "process_group must be a torch.distributed group that this rank belongs to, not "
            f"{group!r}"
        )
    return group


@dataclasses.dataclass(frozen=True)
class Ranks:
    """A process group. `members` are global ranks, and `index` is this process's place in them."""

    members: tuple[int, ...] = ()
    index: int = 0
    group: Any = dataclasses.field(default=None, compare=False)
    # Where `near` has found that the group can exchange values.
    device: torch.device | None = dataclasses.field(default=None, compare=False)

    @classmethod
    def of(cls, group: Any = None) -> "Ranks":
        """The ranks of `group`. None is the default group, or `ALONE` if there is none."""
        if not has_process_group() or dist.get_world_size(group) == 1:
            return ALONE
        group = dist.group.WORLD if group is None else group
        return cls(tuple(dist.get_process_group_ranks(group)), dist.get_rank(group), group)

    def near(self, devices: Iterable[torch.device]) -> "Ranks":
        """The same ranks, which talk on the first of the model's `devices` if they need a GPU."""
        if not self.members:
            return self
        kind = self._backend_device()
        found = next((device for device in devices if device.type == kind.type), kind)
        return dataclasses.replace(self, device=found)

    def _backend_device(self) -> torch.device:
        """The CPU if the group has a backend for it, so that the GPU's queue need not drain."""
        return exchange_device(self.group)

    @property
    def size(self) -> int:
        return len(self.members) or 1

    def __str__(self) -> str:
        return f"ranks {list(self.members)}" if self.members else "one process"

    def exchange(self, values: Sequence[float]) -> list[list[float]]:
        """Returns every rank's `values`, by its index. It is an all-gather."""
        if not self.members:
            return [list(values)]
        device = self.device or self._backend_device()
        with without_torch_function():
            own = queued_to(torch.tensor(values, dtype=torch.float64, device="cpu"), device)
            rows = [torch.empty_like(own) for _ in self.members]
            dist.all_gather(rows, own, group=self.group)
            return torch.stack(rows).tolist()

    def sum_(self, tensors: Sequence[Tensor]) -> None:
        """Replaces each tensor by its sum over the ranks, with the same bits on all of them."""
        if not self.members:
            return
        for bucket in _buckets(tensors):
            in_place = len(bucket) == 1 and bucket[0].is_contiguous()
            flat = bucket[0].view(-1) if in_place else torch.cat([t.flatten() for t in bucket])
            # Offloaded shards are on the CPU, for which the group may have no backend.
            sent = flat.to(self.device) if flat.is_cpu and self.device else flat
            dist.all_reduce(sent, group=self.group)
            if sent is not flat:
                flat.copy_(sent)
            if not in_place:
                parts = flat.split([tensor.numel() for tensor in bucket])
                foreach_copy_(bucket, list(map(Tensor.view_as, parts, bucket)))

    def own_row_of_sum(self, rows: Tensor) -> Tensor:
        """Sums `rows`, `[ranks, N]`, over the ranks, each of which gets the row of its index."""
        if not self.members:
            return rows[0]
        own = torch.empty_like(rows[0])
        # Older versions of torch have only the second name.
        scatter = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor
        scatter(own, rows.view(-1), group=self.group)
        return own


ALONE = Ranks()


def _buckets(tensors: Sequence[Tensor]) -> Iterator[list[Tensor]]:
    alike: dict[tuple[torch.device, torch.dtype], list[Tensor]] = {}
    for tensor in tensors:
        alike.setdefault((tensor.device, tensor.dtype), []).append(tensor)
    for kind in alike.values():
        bucket: list[Tensor] = []
        size = 0
        for tensor in kind:
            if bucket and size + tensor.nbytes > _BUCKET_BYTES:
                yield bucket
                bucket, size = [], 0
            bucket.append(tensor)
            size += tensor.nbytes
        yield bucket
