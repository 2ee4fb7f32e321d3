"""The passes that turn records into clip factors and sums."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from fastdp.clipping.chains import Chains
from fastdp.clipping.cuts import Cuts
from fastdp.clipping.layouts import SILENT
from fastdp.clipping.merging import merge
from fastdp.clipping.objective import Objective
from fastdp.clipping.phases import BACKWARD, NORMS, SECOND_BACKWARD, Phases
from fastdp.clipping.probe import Prover
from fastdp.clipping.records import Record
from fastdp.clipping.routes import SLOW
from fastdp.clipping.site import Edge, SiteNode, Visit
from fastdp.clipping.slots import Slot
from fastdp.clipping.sums import GradientSums
from fastdp.errors import FastDPError


class Proven(NamedTuple):
    """A graph whose sites all have their layouts."""

    objective: Objective
    prover: Prover
    cuts: Cuts
    phases: Phases


class _Shelf:
    """Holds records, and notices if their tensors are changed meanwhile."""

    def __init__(self) -> None:
        self.held: dict[Slot, list[tuple[Record, list[int]]]] = {}

    def put(self, slot: Slot, record: Record) -> None:
        self.held.setdefault(slot, []).append((record, [t._version for t in record.tensors]))

    def take(self, slot: Slot) -> list[Record]:
        held = self.held.pop(slot)
        for record, versions in held:
            if versions != [tensor._version for tensor in record.tensors]:
                raise FastDPError(
                    f"The output gradient of the layer of parameter {slot.name!r} was changed in "
                    "place while fastdp held it. Have the hook or autograd.Function that does so "
                    "return a new tensor."
                )
        return [record for record, _ in held]


class Pass(ABC):
    """Receives the records of one backward pass, and makes one of those of each parameter."""

    last, phase = True, BACKWARD

    def __init__(self, proven: Proven) -> None:
        self.proven, self.objective = proven, proven.objective
        self._chains = Chains(self.objective.samples, self._wait, self.objective.streams)
        self._waiting = _Shelf()

    @abstractmethod
    def use(self, slot: Slot, record: Record) -> None:
        """Is called once for each parameter, unless a compiled graph has hidden a second use."""

    def visit(self, site: SiteNode, grads: Tensor | None) -> Visit:
        layout = None if site.layout is SILENT else site.layout
        if not self.proven.cuts.chained:
            return Visit(grads, layout)
        if self._chains.is_pulling(site):
            return Visit(None)
        # In a chain, a custom function turns the missing gradient into zeros.
        return Visit(None if site.layout is None else grads, layout, self._chains.pulled(site))

    def passes_on(self, site: SiteNode) -> bool:
        return site in self.proven.cuts.passing

    def deliver(self, edge: Edge, record: Record) -> None:
        self._chains.deliver(edge, record)

    def deliver_compiled(self, parameter: Tensor, record: Record, grads: Tensor) -> None:
        layout = self.proven.prover.compiled_layout(self.objective, parameter, record, grads)
        if layout is not SILENT:
            self._wait(parameter, record if layout.one_row_each else record.grouped(layout))
            # Autograd reaches the parameter only after the whole graph, too late to save memory.
            if not (slot := self.objective.slot(parameter)).shared:
                self._release(slot)

    def arrive(self, parameter_id: int, grad: Tensor | None) -> None:
        if self._chains.is_pulling(parameter_id):
            return
        slot = self.objective.reached[parameter_id]
        if grad is not None and parameter_id not in self.proven.cuts.chained:
            raise self.objective.stray(slot.parameter)
        self._release(slot)

    def _backward(self) -> None:
        try:
            with self.proven.phases.span(self.phase):
                self.objective.backward(self)
        finally:
            self._chains.close()
        for slot in list(self._waiting.held):
            self._release(slot)

    def _wait(self, parameter: Tensor, record: Record) -> None:
        if parameter.numel():
            self._waiting.put(self.objective.slot(parameter), record)

    def _release(self, slot: Slot) -> None:
        if slot in self._waiting.held:
            # Nothing here is differentiated, and the ops' autograd wrappers cost microseconds.
            with torch._C._AutoDispatchBelowAutograd(), self.proven.phases.span(NORMS, (slot,)):
                self.use(slot, self._merged(slot, self._waiting.take(slot)))

    def _merged(self, slot: Slot, records: list[Record]) -> Record:
        record = merge(records, slot.wanted_route)
        route = SLOW if self._chains.is_slowed(slot.parameter) else record.route
        slot.planned = route, record.bytes_per_sample
        return record


class HoldingPass(Pass):
    """Holds the records until their clip factors are known."""

    def __init__(self, proven: Proven) -> None:
        super().__init__(proven)
        self._records = _Shelf()

    def use(self, slot: Slot, record: Record) -> None:
        self._records.put(slot, record)

    def records_of(self, slots: Iterable[Slot]) -> dict[Slot, Record]:
        records = {}
        for slot in [slot for slot in slots if slot in self._records.held]:
            held = self._records.take(slot)
            slot.shared |= len(held) > 1
            records[slot] = self._merged(slot, held) if len(held) > 1 else held[0]
        return records


class RecordPass(HoldingPass):
    """The only pass of the one-pass schedule."""

    def run(self) -> dict[Slot, Record]:
        self._backward()
        return self.records_of(self._records.held)


class NormPass(Pass):
    """The first of two passes."""

    last = False

    def __init__(self, proven: Proven) -> None:
        super().__init__(proven)
        self._squares: dict[Slot, Tensor] = {}
        self._incomplete = False

    def use(self, slot: Slot, record: Record) -> None:
        if slot in self._squares:
            slot.shared = self._incomplete = True
        self._squares[slot] = record.squared_norms()

    def run(self) -> dict[Slot, Tensor]:
        self._backward()
        return NormPass(self.proven).run() if self._incomplete else self._squares


class SumPass(Pass):
    """The second of two passes."""

    phase = SECOND_BACKWARD

    def __init__(
        self,
        proven: Proven,
        sums: GradientSums,
        factors: dict[Slot, Tensor],
        first: dict[Slot, Tensor],
    ) -> None:
        super().__init__(proven)
        self._sums, self._factors, self._first = sums, factors, first

    def use(self, slot: Slot, record: Record) -> None:
        # The factors bound what the first pass saw. Should a gradient have grown since, as with a
        # random recomputation, it is shrunk back to that norm.
        then, now = self._first[slot], record.squared_norms()
        shrink = torch.where(now <= then, 1, (then / now).sqrt().nan_to_num(0, 0))
        self._sums.add({slot: record}, self._factors[slot].to(shrink.device) * shrink)

    def run(self) -> None:
        self._backward()
