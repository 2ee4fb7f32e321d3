"""Joins a clipper to a model under FSDP2.

FSDP gathers and frees the parameters. The sums are reduced here, as each unit's backward ends.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from fastdp._distributed import collective_order
from fastdp._distributed.collectives import ALONE, Ranks, digest
from fastdp._distributed.sharded_sum import ShardedSum
from fastdp._distributed.topology import Share, Topology, checksum, sharded_too_late
from fastdp._engine.clip_functions import FLAT, PER_LAYER, ClipFunction
from fastdp._engine.parameters import Member, ShardedSlot, Slot
from fastdp._engine.phases import SUMS
from fastdp._engine.streams import CallerStreams
from fastdp._torch_compat import fsdp
from fastdp._torch_compat.runtime import is_in_backward
from fastdp.errors import FastDPError
from fastdp.nn.inspection import PARALLELISM_REFUSAL


def check_settings(clipping: str, schedule: str) -> None:
    """Refuses the kinds of clipping that would hold every layer's whole weights or sums at once."""
    if clipping != PER_LAYER and (clipping, schedule) != (FLAT, "two_pass"):
        raise FastDPError(
            f"FSDP2 does not support clipping={clipping!r} with schedule={schedule!r}. Use flat "
            "clipping with schedule='two_pass', or clipping='per_layer'."
        )


def _checked_mesh(units: list[fsdp.Unit]) -> Any:
    mesh = units[0].mesh
    if any(unit.mesh != mesh for unit in units):
        raise FastDPError(f"fully_shard was given several meshes. {PARALLELISM_REFUSAL}")
    if mesh.ndim > 1 and mesh.size() != dist.get_world_size():
        raise FastDPError(f"The hybrid mesh leaves out some ranks. {PARALLELISM_REFUSAL}")
    if any(unit.reshards_to_smaller_mesh for unit in units):
        raise FastDPError(
            "fully_shard's reshard_after_forward is a number of ranks, which is not supported. "
            "Make it True or False."
        )
    return mesh


class Sharded(Topology):
    """Each rank holds a shard of the model. Making this is a collective.

    Attributes:
        shards: The ranks that hold one copy of the model between them.
        replicas: The ranks that hold the same shard as this one, on a hybrid mesh.
    """

    is_sharded = True
    sum: ShardedSum

    def __init__(self, model: nn.Module, clipped: ShardedSum, clip_function: ClipFunction) -> None:
        super().__init__(clipped, clip_function)
        modules = fsdp.sharded_modules(model)
        for module in modules:
            fsdp.check(module)
        self._modules, self._slots, self._phases = modules, clipped.slots, clipped.phases
        groups = {id(group): group for module in modules for group in fsdp.groups_of(module)}
        self._units = [fsdp.Unit(group) for group in groups.values()]
        mesh = _checked_mesh(self._units)
        hybrid = mesh.ndim > 1
        self._group = dist.group.WORLD if hybrid else mesh.get_group()
        self._devices = list(dict.fromkeys(unit.device for unit in self._units))
        # Set during a backward call on a GPU.
        self._streams: CallerStreams | None = None
        self.shards = Ranks.of(mesh.get_group(mesh.ndim - 1)).near(self._devices)
        self.replicas = Ranks.of(mesh.get_group(0)).near(self._devices) if hybrid else ALONE
        self._order = collective_order.CollectiveOrder(
            self.shards, lambda unit: self._units[unit].lend_shards(), self._reduce
        )
        self._check_layout()
        # FSDP makes the parameters that the layers see when it first gathers them.
        for module in modules:
            module.unshard()
            module.reshard()

    @property
    def group(self) -> Any:
        return self._group

    def start(self) -> None:
        for number, unit in enumerate(self._units):
            unit.attach(functools.partial(self._gather, number), self._reduce_finished)

    def check_members(self, members: list[Member]) -> None:
        known = {id(pair[1]) for unit in self._units for pair in fsdp.parameter_pairs(unit.group)}
        if any(member.stored is not None and id(member.stored) not in known for member in members):
            raise sharded_too_late()

    def shares(self, totals: dict[Slot, Tensor], ranks: Ranks, seed: int | None) -> list[Share]:
        whole = [total for slot, total in totals.items() if not isinstance(slot, ShardedSlot)]
        shards = [total for slot, total in totals.items() if isinstance(slot, ShardedSlot)]
        own_seed = None if seed is None else digest((seed, self.shards.index))
        return [Share(shards, self.replicas, own_seed), Share(whole, ranks, seed)]

    def facts(self, *, with_weights: bool) -> dict[str, float]:
        facts = super().facts(with_weights=with_weights)
        facts["shard"], facts["copy"] = self.shards.index, self.replicas.index
        facts["reductions"] = digest(self.sum.reductions(self._slots))
        if with_weights and self.replicas.size > 1:
            facts["shard_weights"] = checksum(s for s in self._slots if isinstance(s, ShardedSlot))
        return facts

    def remove(self) -> None:
        for unit in self._units:
            unit.detach()

    def backward(self) -> contextlib.AbstractContextManager[None]:
        return self._backward() if self.sum.is_attached else contextlib.nullcontext()

    @contextlib.contextmanager
    def _backward(self) -> Iterator[None]:
        """Ends a backward call on all ranks together, so that the user's collectives may follow."""
        self._streams = CallerStreams.of(self._devices)
        try:
            yield
            self._reduce_finished(all_of_them=True)
            self._order.wait_for(collective_order.END_OF_BACKWARD)
        except Exception as error:
            self._abandon()
            if not isinstance(error, collective_order.OtherRankFailed):
                # The error at hand says more than a lost connection would.
                with contextlib.suppress(RuntimeError):
                    self._order.wait_for(collective_order.FAILED)
            raise
        finally:
            # No sum may wait for a later call, out of the reach of `zero_grad()`.
            self.sum.pending.clear()
            self._streams = None

    def wait_for_step(self) -> None:
        """Serves the ranks that have physical batches left, until all have come to the step."""
        self._wait_for(collective_order.STEP)
        # A forward without a backward leaves weights gathered, and they would miss the update.
        self._free()

    def _check_layout(self) -> None:
        stored = [[pair[1] for pair in fsdp.parameter_pairs(unit.group)] for unit in self._units]
        layout = [[(tuple(p.shape), p.dtype, p.requires_grad) for p in own] for own in stored]
        everyone = Ranks.of(self.group).near(self._devices)
        if len({row[0] for row in everyone.exchange([digest(layout)])}) > 1:
            raise FastDPError(
                "The ranks have sharded different models, or frozen different parameters. "
                + PARALLELISM_REFUSAL
            )

    def _slots_of(self, unit: int) -> list[ShardedSlot]:
        found = (self._slots.get(pair[0]) for pair in fsdp.parameter_pairs(self._units[unit].group))
        return [slot for slot in found if isinstance(slot, ShardedSlot)]

    def _wait_for(self, kind: int, unit: int = -1, own: Callable[[], None] | None = None) -> None:
        try:
            self._order.wait_for(kind, unit, own)
        except collective_order.OtherRankFailed:
            if not is_in_backward():
                self._abandon()
            raise

    def _gather(self, unit: int, own: Callable[[], None]) -> None:
        self._wait_for(collective_order.GATHER, unit, own)

    def _reduce(self, unit: int) -> None:
        slots = self._slots_of(unit)
        with torch.no_grad(), self._phases.span(SUMS, slots):
            if self._streams is None:
                self.sum.reduce(slots, self.shards)
            else:
                self._streams.run(self.sum.reduce, slots, self.shards, lends=False)

    def _reduce_finished(self, all_of_them: bool = False) -> None:
        for number in reversed(range(len(self._units))):
            if not self.sum.pending:
                return
            finished = all_of_them or not self._units[number].in_backward
            if finished and not self.sum.pending.keys().isdisjoint(self._slots_of(number)):
                self._order.wait_for(collective_order.REDUCE, number)

    def _abandon(self) -> None:
        self.sum.pending.clear()
        self.sum.invalidate("may lack samples, as a backward failed on one of the ranks")
        self._free()

    def _free(self) -> None:
        for module in self._modules:
            fsdp.end_iteration(module)
        for module in self._modules:
            module.reshard()
