"""The passes that turn records into clip factors and sums."""

from abc import ABC, abstractmethod

import torch
from torch import Tensor

from fastdp import ops
from fastdp.clipping.objective import Objective
from fastdp.clipping.records import KeptRecord, Record, merge
from fastdp.clipping.slots import Slot
from fastdp.clipping.sums import GradientSums
from fastdp.errors import FastDPError


class Pass(ABC):
    """Receives the records of one backward pass."""

    def __init__(self, objective: Objective) -> None:
        self.objective = objective

    def receive(self, parameter: Tensor, record: Record, output_grads: Tensor) -> None:
        slot = self.objective.reached.get(id(parameter))
        if slot is None:
            raise FastDPError(
                f"A DP layer used a parameter of shape {list(parameter.shape)} that it no longer "
                "holds. Do not swap parameters between the forward and the backward pass."
            )
        if output_grads.shape[0] != self.objective.samples:
            raise FastDPError(
                f"The layer of parameter {slot.name!r} has an output of shape "
                f"{list(output_grads.shape)} for {self.objective.samples} samples: its rows are "
                "not batch-first. Time-major, folded and broadcast inputs are not supported. Give "
                "the layer an input [B, ...] (expand shared position ids to [B, T]), or freeze it."
            )
        if parameter.numel():
            # Nothing here is differentiated, and the ops' autograd wrappers cost microseconds.
            with torch._C._AutoDispatchBelowAutograd():
                self.take(slot, record, output_grads)

    @abstractmethod
    def take(self, slot: Slot, record: Record, output_grads: Tensor) -> None: ...


class _RoutingPass(Pass):
    """Routes each parameter's record, after merging those of a parameter with several sites."""

    def __init__(self, objective: Objective) -> None:
        super().__init__(objective)
        self._waiting: dict[Slot, list[Record]] = {}
        self._versions: list[tuple[Slot, Tensor, int]] = []

    @abstractmethod
    def use(self, slot: Slot, record: Record) -> None: ...

    def take(self, slot: Slot, record: Record, output_grads: Tensor) -> None:
        if slot.shared:
            self._hold(slot, record)
        else:
            self.use(slot, self._route(slot, [record]))

    def _route(self, slot: Slot, records: list[Record]) -> Record:
        record = merge(records, slot.wanted_route)
        if self.objective.samples:
            slot.planned = record.route, record.bytes_per_sample
        return record

    def _hold(self, slot: Slot, record: Record) -> None:
        self._waiting.setdefault(slot, []).append(record)
        self._versions += [(slot, tensor, tensor._version) for tensor in record.tensors]

    def _released(self) -> dict[Slot, list[Record]]:
        for slot, tensor, version in self._versions:
            if tensor._version != version:
                raise FastDPError(
                    f"The output gradient of the layer of parameter {slot.name!r} was changed in "
                    "place while fastdp held it. Have the hook or autograd.Function that does so "
                    "return a new tensor."
                )
        waiting, self._waiting, self._versions = self._waiting, {}, []
        return waiting


class RecordPass(_RoutingPass):
    """The only pass of the one-pass schedule."""

    def use(self, slot: Slot, record: Record) -> None:
        self._hold(slot, record)

    def run(self) -> dict[Slot, Record]:
        self.objective.backward(self.receive, last=True)
        records = {}
        for slot, held in self._released().items():
            slot.shared |= len(held) > 1
            records[slot] = self._route(slot, held) if slot.shared else held[0]
        return records


class NormPass(_RoutingPass):
    """The first of two passes."""

    def __init__(self, objective: Objective) -> None:
        super().__init__(objective)
        self._parts: list[tuple[Slot, Tensor]] = []

    def use(self, slot: Slot, record: Record) -> None:
        self._parts.append((slot, record.squared_norms()))

    def run(self) -> dict[Slot, Tensor]:
        self.objective.backward(self.receive)
        for slot, held in self._released().items():
            self.use(slot, self._route(slot, held))
        seen = set()
        for slot, _ in self._parts:
            slot.shared |= slot in seen
            seen.add(slot)
        if len(seen) < len(self._parts):
            # A record was dropped before its parameter turned out to have another site.
            return NormPass(self.objective).run()
        return dict(self._parts)


class SumPass(_RoutingPass):
    """The second of two passes."""

    def __init__(
        self, objective: Objective, sums: GradientSums, factors: Tensor, first: dict[Slot, Tensor]
    ) -> None:
        super().__init__(objective)
        self._sums, self._factors, self._first = sums, factors, first

    def use(self, slot: Slot, record: Record) -> None:
        # The factors bound what the first pass saw. Should a gradient have grown since, as with a
        # random recomputation, it is shrunk back to that norm.
        then, now = self._first[slot], record.squared_norms()
        shrink = torch.where(now <= then, 1, (then / now).sqrt().nan_to_num(0, 0))
        self._sums.add({slot: record}, self._factors.to(shrink.device) * shrink)

    def run(self) -> None:
        self.objective.backward(self.receive, last=True)
        for slot, held in self._released().items():
            self.use(slot, self._route(slot, held))


def squared_norms(records: dict[Slot, Record]) -> list[Tensor]:
    """Parts, `[B]` or `[N,B]`, of the squared norms. Small parameters share a call."""
    parts = []
    together: dict[tuple[torch.device, torch.dtype], list[Tensor]] = {}
    for record in records.values():
        if isinstance(record, KeptRecord) and len(record.tensors) == 1:
            (grads,) = record.tensors
            together.setdefault((grads.device, grads.dtype), []).append(grads)
        else:
            parts.append(record.squared_norms())
    return parts + [ops.kept_norms(group) for group in together.values()]
