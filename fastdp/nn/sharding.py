"""Joins a clipper to a model under FSDP2.

FSDP gathers and frees the parameters. The sums are reduced here, as each unit's backward ends.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from fastdp.clipping import turns
from fastdp.clipping.bounds import FLAT, PER_LAYER
from fastdp.clipping.phases import SUMS, Phases
from fastdp.clipping.ranks import ALONE, Ranks, digest
from fastdp.clipping.shards import ShardedSums
from fastdp.clipping.slots import Member, ShardedSlot, Slots
from fastdp.clipping.streams import CallerStreams
from fastdp.errors import FastDPError
from fastdp.nn import fsdp
from fastdp.nn.inspection import PARALLELISM_REFUSAL


def check_settings(clipping: str, schedule: str) -> None:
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


class Sharding:
    """Making one is a collective.

    Attributes:
        group: All the ranks that train the model.
        shards: Those that hold one copy of it between them.
        replicas: Those that hold the same shard as this one, on a hybrid mesh.
    """

    def __init__(self, model: nn.Module, slots: Slots, phases: Phases) -> None:
        modules = fsdp.sharded_modules(model)
        self._modules, self._slots, self._phases = modules, slots, phases
        groups = {id(group): group for module in modules for group in fsdp.groups_of(module)}
        self._units = [fsdp.Unit(group) for group in groups.values()]
        mesh = _checked_mesh(self._units)
        hybrid = mesh.ndim > 1
        self.group = dist.group.WORLD if hybrid else mesh.get_group()
        self._devices = list(dict.fromkeys(unit.device for unit in self._units))
        # Set during a backward call on a GPU.
        self._streams: CallerStreams | None = None
        self.shards = Ranks.of(mesh.get_group(mesh.ndim - 1)).near(self._devices)
        self.replicas = Ranks.of(mesh.get_group(0)).near(self._devices) if hybrid else ALONE
        self.sums = ShardedSums(phases, self.shards)
        self._turns = turns.Turns(
            self.shards, lambda unit: self._units[unit].lend_shards(), self._reduce
        )
        self._check_layout()
        # FSDP makes the parameters that the layers see when it first gathers them.
        for module in modules:
            module.unshard()
            module.reshard()

    def start(self) -> None:
        for number, unit in enumerate(self._units):
            unit.attach(
                functools.partial(self._gather, number),
                functools.partial(self._note_zeros, number),
                self._reduce_finished,
            )

    def stored_ids(self) -> set[int]:
        return {id(pair[1]) for unit in self._units for pair in fsdp.parameter_pairs(unit.group)}

    def remove(self) -> None:
        for unit in self._units:
            unit.detach()

    @contextlib.contextmanager
    def backward(self) -> Iterator[None]:
        """It ends on all ranks together, so that the user's own collectives may follow it."""
        self._streams = CallerStreams.of(self._devices)
        try:
            yield
            self._reduce_finished(all_of_them=True)
            self._turns.take(turns.END_OF_BACKWARD)
        except Exception as error:
            self._abandon()
            if not isinstance(error, turns.OtherRankFailed):
                # The error at hand says more than a lost connection would.
                with contextlib.suppress(RuntimeError):
                    self._turns.take(turns.FAILED)
            raise
        finally:
            # No sum may wait for a later call, out of the reach of `zero_grad()`.
            self.sums.pending.clear()
            self._streams = None

    def meet(self) -> None:
        """Serves the ranks that have physical batches left, until all have come to the step."""
        self._take(turns.STEP)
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

    def _take(self, kind: int, unit: int = -1, own: Callable[[], None] | None = None) -> None:
        try:
            self._turns.take(kind, unit, own)
        except turns.OtherRankFailed:
            if torch._C._current_graph_task_id() == -1:
                self._abandon()
            raise

    def _gather(self, unit: int, own: Callable[[], None]) -> None:
        self._take(turns.GATHER, unit, own)

    def _note_zeros(self, unit: int) -> None:
        with torch._C.DisableTorchFunction():
            for slot in self._slots_of(unit):
                slot.note_values()

    def _reduce(self, unit: int) -> None:
        slots = self._slots_of(unit)
        with torch.no_grad(), self._phases.span(SUMS, slots):
            if self._streams is None:
                self.sums.reduce(slots)
            else:
                self._streams.run(self.sums.reduce, slots, lends=False)

    def _reduce_finished(self, all_of_them: bool = False) -> None:
        for number in reversed(range(len(self._units))):
            if not self.sums.pending:
                return
            finished = all_of_them or not self._units[number].in_backward
            if finished and not self.sums.pending.keys().isdisjoint(self._slots_of(number)):
                self._turns.take(turns.REDUCE, number)

    def _abandon(self) -> None:
        self.sums.pending.clear()
        self.sums.taint(self._slots, "may lack samples, as a backward failed on one of the ranks")
        self._free()

    def _free(self) -> None:
        for module in self._modules:
            fsdp.end_iteration(module)
        for module in self._modules:
            module.reshard()


def check_sharded_first(sharding: Sharding | None, members: list[Member]) -> None:
    stored = {id(member.stored) for member in members if member.stored is not None}
    if stored and (sharding is None or stored - sharding.stored_ids()):
        raise FastDPError(
            "fully_shard was applied after the Clipper was made, and has replaced its parameters. "
            "Shard the model first, then make the Clipper and the optimizer."
        )
