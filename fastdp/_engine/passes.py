"""The backward passes that receive sample grads from the sites, and take their norms or sums."""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterable
from operator import attrgetter

import torch
from torch import Tensor

from fastdp._engine.clipped_sum import ClippedSum
from fastdp._engine.graph import Edge
from fastdp._engine.parameters import Slot
from fastdp._engine.phases import BACKWARD, NORMS, SECOND_BACKWARD, Phases
from fastdp._engine.rows.assignment import PROVED, AssignedRows
from fastdp._engine.rows.compiled import CompiledSites
from fastdp._engine.rows.layouts import SILENT
from fastdp._engine.sample_grads.base import SampleGrad
from fastdp._engine.sample_grads.derived import Chains
from fastdp._engine.sample_grads.ragged import by_sample
from fastdp._engine.sample_grads.routes import SLOW
from fastdp._engine.sample_grads.shared import merge
from fastdp._engine.sites.contract import SiteNode, Visit, Work
from fastdp._torch_compat.nodes import LEAF
from fastdp._torch_compat.runtime import below_autograd
from fastdp._torch_compat.tensors import version_of
from fastdp.errors import FastDPError

# Sample grads, each with the sum of its tensors' versions when it was put aside.
Held = list[tuple[SampleGrad, int]]
_bytes_of = attrgetter("nbytes")


def _changed(slot: Slot) -> FastDPError:
    return FastDPError(
        f"The output gradient of the layer of parameter {slot.name!r} was changed in place while "
        "fastdp held it. Have the hook or autograd.Function that does so return a new tensor."
    )


def _unchanged(slot: Slot, held: Held) -> list[SampleGrad]:
    """Returns the sample grads, unless one of their tensors has been changed meanwhile."""
    found = []
    for sample_grad, versions in held:
        if versions != sum(map(version_of, sample_grad.tensors)):
            raise _changed(slot)
        found.append(sample_grad)
    return found


class Pass(ABC):
    """Receives the sample grads of one backward pass, and merges those of each parameter.

    It lets small ones gather, since Python was measured two to three times faster in a loop of its
    own than between kernels.
    """

    last, phase = True, BACKWARD

    def __init__(self, rows: AssignedRows, phases: Phases) -> None:
        self.rows, self.objective, self.phases = rows, rows.objective, phases
        self._chains = Chains(self.objective.samples, self._wait, self.objective.streams)
        self._postponed: list[tuple[Work, SiteNode, tuple[Tensor, ...], int]] = []
        # By the id of the parameter: what was delivered, and whose uses autograd has been through.
        self._waiting: defaultdict[int, Held] = defaultdict(list)
        self._arrived: list[int] = []
        self._bytes, self._most_bytes = 0, self.objective.patience
        self._compiled = CompiledSites()
        self.last = self.last and not self.objective.retains_graph

    @abstractmethod
    def use(self, slot: Slot, sample_grad: SampleGrad) -> None:
        """Takes a parameter's sample grad. It comes once, unless a compiled graph hid a use."""

    def visit(self, site: SiteNode, grads: Tensor | None) -> Visit:
        layout = None if site.layout is SILENT else site.layout
        if grads is not None and site in self.objective.common_terms:
            grads = self.objective.shared_out(grads)
        if not self.rows.boundary.chained:
            return Visit(grads, layout)
        if self._chains.pulls and self._chains.is_pulling(site):
            return Visit(grads if site in self._chains.crossed else None)
        # In a chain, a custom function turns the missing gradient into zeros.
        return Visit(None if site.layout is None else grads, layout, self._chains.pulled(site))

    def postpones(self, site: SiteNode, work: Work, tensors: tuple[Tensor, ...]) -> bool:
        g, x, _ = tensors
        size = g.nbytes + x.nbytes
        # A chain cannot wait: autograd is about to visit its nodes.
        if size >= self._most_bytes or not (site.direct and site.on_data) or self._chains.pulls:
            return False
        self._postponed.append((work, site, tensors, version_of(g) + version_of(x)))
        self._bytes += size
        return True

    def passes_on(self, site: SiteNode) -> bool:
        return site in self.rows.boundary.passing or site in self._chains.crossed

    def deliver(self, edge: Edge, sample_grad: SampleGrad) -> None:
        if type(edge[0]) is LEAF:
            self._wait(edge[0].variable, sample_grad)
        else:
            self._chains.deliver(edge, sample_grad)

    def deliver_compiled(self, parameter: Tensor, sample_grad: SampleGrad, grads: Tensor) -> None:
        slot = self.objective.slot(parameter)
        site = self._compiled.next(slot, sample_grad, grads)
        layout = self.rows.compiled.layout(site, self.objective.samples)
        if layout is not SILENT:
            self._wait(parameter, by_sample(sample_grad, layout))
            # Autograd reaches the parameter only after the whole graph, too late to save memory.
            if not slot.shared:
                self._release([id(parameter)])

    def arrive(self, parameter_id: int, grad: Tensor | None) -> None:
        if self._chains.pulls and self._chains.is_pulling(parameter_id):
            return
        if grad is not None and parameter_id not in self.rows.boundary.chained:
            raise self.objective.stray(self.objective.reached[parameter_id].parameter)
        self._arrived.append(parameter_id)
        if self._bytes >= self._most_bytes:
            self._catch_up()

    def _backward(self) -> None:
        with self.phases.span(self.phase):
            try:
                self.objective.backward(self)
            finally:
                self._chains.close()
            self._catch_up()
            self._release(self._waiting)

    def _wait(self, parameter: Tensor, sample_grad: SampleGrad) -> None:
        if id(parameter) not in self.objective.reached:
            raise self.objective.swapped(parameter)
        if sample_grad.route == SLOW:
            sample_grad = sample_grad.kept()
        tensors = sample_grad.tensors
        self._waiting[id(parameter)].append((sample_grad, sum(map(version_of, tensors))))
        self._bytes += sum(map(_bytes_of, tensors))

    def _catch_up(self) -> list[int]:
        """Uses the sample grads of the parameters that have arrived, and returns their ids."""
        self._postponed.reverse()
        while self._postponed:
            work, site, tensors, versions = self._postponed.pop()
            if versions != version_of(tensors[0]) + version_of(tensors[1]):
                raise _changed(self.objective.slot(site.leaves[0]))
            work(site, self, *tensors)
            del tensors
        arrived, self._arrived, self._bytes = self._arrived, [], 0
        self._release(arrived)
        return arrived

    def _release(self, parameter_ids: Iterable[int]) -> None:
        reached, waiting = self.objective.reached, self._waiting
        slots = [reached[key] for key in parameter_ids if key in waiting]
        # Nothing here is differentiated, and the ops' autograd wrappers cost microseconds.
        with below_autograd():
            for slot in self.phases.each(NORMS, slots):
                held = waiting.pop(id(slot.parameter), None)
                if held and slot.parameter.numel():
                    self.use(slot, self._merged(slot, _unchanged(slot, held)))

    def _merged(self, slot: Slot, sample_grads: list[SampleGrad]) -> SampleGrad:
        sample_grad, key = merge(sample_grads, slot.wanted_route), id(slot.parameter)
        route = SLOW if key in self._chains.slowed else sample_grad.route
        slot.planned = route, sample_grad.bytes_per_sample, self.rows.known.get(key, PROVED)
        return sample_grad


class HoldingPass(Pass):
    """Holds the sample grads until their clip factors are known."""

    def __init__(self, rows: AssignedRows, phases: Phases) -> None:
        super().__init__(rows, phases)
        self._held: dict[Slot, Held] = {}

    def use(self, slot: Slot, sample_grad: SampleGrad) -> None:
        versions = sum(map(version_of, sample_grad.tensors))
        self._held.setdefault(slot, []).append((sample_grad, versions))

    def sample_grads_of(self, slots: Iterable[Slot]) -> dict[Slot, SampleGrad]:
        """Hands over, and forgets, what it holds for these parameters."""
        sample_grads = {}
        for slot in [slot for slot in slots if slot in self._held]:
            held = _unchanged(slot, self._held.pop(slot))
            slot.shared |= len(held) > 1
            sample_grads[slot] = self._merged(slot, held) if len(held) > 1 else held[0]
        return sample_grads


class SinglePass(HoldingPass):
    """Returns every parameter's sample grad. It is the only pass of the one-pass schedule."""

    def run(self) -> dict[Slot, SampleGrad]:
        self._backward()
        return self.sample_grads_of(self._held)


class NormPass(Pass):
    """Takes each parameter's squared norms, and keeps the graph for a second pass."""

    last = False

    def __init__(self, rows: AssignedRows, phases: Phases) -> None:
        super().__init__(rows, phases)
        self._squares: dict[Slot, Tensor] = {}
        self._incomplete = False

    def use(self, slot: Slot, sample_grad: SampleGrad) -> None:
        if slot in self._squares:
            slot.shared = self._incomplete = True
        self._squares[slot] = sample_grad.measured()[0]

    def run(self) -> dict[Slot, Tensor]:
        self._backward()
        return NormPass(self.rows, self.phases).run() if self._incomplete else self._squares


class SumPass(Pass):
    """Adds each sample grad to the sum as it comes, with the factors that a `NormPass` led to."""

    phase = SECOND_BACKWARD

    def __init__(
        self,
        rows: AssignedRows,
        clipped: ClippedSum,
        factors: dict[Slot, Tensor],
        first: dict[Slot, Tensor],
    ) -> None:
        super().__init__(rows, clipped.phases)
        self._sum, self._factors, self._first = clipped, factors, first

    def use(self, slot: Slot, sample_grad: SampleGrad) -> None:
        # The factors bound what the first pass saw. Should a gradient have grown since, as with a
        # random recomputation, it is shrunk back to that norm.
        then, (now, sample_grad) = self._first[slot], sample_grad.measured()
        shrink = torch.where(now <= then, 1, (then / now).sqrt().nan_to_num(0, 0))
        self._sum.add({slot: sample_grad}, self._factors[slot].to(shrink.device) * shrink)

    def run(self) -> None:
        self._backward()
