"""Proves whose each site's rows are, by carrying owners backward from the losses through the graph.

The rules never wait for the device. `tally` does so once, if the data has decided any owner.
"""

import math
from collections import Counter
from collections.abc import Collection, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastdp._engine import graph
from fastdp._engine.graph import Edge
from fastdp._engine.objective import Objective
from fastdp._engine.rows import ownership, unruled
from fastdp._engine.rows.axis_rules import AXIS_RULES
from fastdp._engine.rows.declaration import Declaration
from fastdp._engine.rows.index_rules import INDEX_RULES
from fastdp._engine.rows.ownership import (
    COMMON,
    NO_GRADIENT,
    SHARED,
    UNPROVED,
    Owners,
    Shape,
    State,
    Unowned,
)
from fastdp._engine.rows.slice_rules import LARGE_TABLE, SLICE_RULES, States, Step
from fastdp._engine.sites import broadcast, fallback
from fastdp._engine.sites.contract import SiteNode
from fastdp._torch_compat.node_families import Family
from fastdp._torch_compat.nodes import node_type, outputs_of
from fastdp._torch_compat.saved_values import PackedError

_RULES = SLICE_RULES | INDEX_RULES
_BROADCAST = AXIS_RULES[Family.BROADCAST]
_EXPANSION, _FALLBACK = node_type(broadcast.Expansion), node_type(fallback.Opaque)


class Guess(NamedTuple):
    """The owners that an opaque node's input is assumed to have."""

    node: Any
    position: int
    owners: Owners
    shape: Shape


def _shape(edge: Edge) -> Shape:
    return outputs_of(edge[0])[edge[1]].shape


def _input_shape(edge: Edge) -> Shape | None:
    return None if edge[0] is None or 0 in (shape := _shape(edge)) else shape


def by_record(objective: Objective, run: int) -> Owners:
    """The owners of a tensor in which the records take turns, with `run` elements each."""
    return Owners(run, objective.records, objective.unit_of)


def seeds_of(objective: Objective) -> list[tuple[Edge, State]]:
    """The states of the losses' terms, from which a proof starts."""
    return [
        (edge, by_record(objective, objective.run_length(edge, shape)))
        for edge in objective.terms()
        if 0 not in (shape := _shape(edge))
    ]


class Proof:
    """The states of one graph, for two samples or more.

    Attributes:
        sites: The state of the output of each site that an ordinary gradient reaches.
        leaves: That of each tensor that gets an ordinary gradient, by its id.
        opaque: For each custom function or compiled graph that is reached, its outputs' states.
        guesses: What is assumed of those, except for the ones given as `refuted`.
        probed: The nodes that were probed alone.
        declared: The sites that the declaration fits, each with the grid that rules alone gave it.
        steps: Each node that was reached, with the states of its outputs and of its inputs.
        has_joined: Whether a tensor got two states that were not known to be equal.
    """

    def __init__(
        self,
        objective: Objective,
        declaration: Declaration | None,
        refuted: Collection[Any],
        *,
        seeds: Iterable[tuple[Edge, State]] | None = None,
    ) -> None:
        """Carries `seeds` through the graph. By default they are those of all terms."""
        self._samples, self._declaration, self._refuted = objective.samples, declaration, refuted
        self._survey = objective.survey
        self.sites: dict[SiteNode, State] = {}
        self.leaves: dict[int, State] = {}
        self.opaque: dict[Any, dict[int, State]] = {}
        self.guesses: list[Guess] = []
        self.probed: list[Any] = []
        self.declared: dict[SiteNode, Tensor] = {}
        self.steps: list[tuple[Any, dict[int, State], States]] = []
        self.has_joined = False
        if start := seeds_of(objective) if seeds is None else seeds:
            self._carry(objective.survey, start)

    def step(self, node: Any, outputs: dict[int, State]) -> States:
        """The states of one node's inputs, given those of its outputs."""
        return self._through(node, self._survey.families[node], self._survey.edges[node], outputs)

    def _carry(self, survey: graph.Survey, seeds: Iterable[tuple[Edge, State]]) -> None:
        """Visits each node after all that use its outputs."""
        states: dict[Any, dict[int, State]] = {}
        users = Counter([child for edges in survey.edges.values() for child, _ in edges])

        def give(edge: Edge, state: State) -> None:
            known = states.get(edge[0])
            if known is None:
                states[edge[0]] = {edge[1]: state}
            elif (old := known.setdefault(edge[1], state)) is not state:
                is_trivial = NO_GRADIENT in (old, state) or ownership.is_same(old, state)
                self.has_joined |= not is_trivial
                known[edge[1]] = ownership.joined(old, state, _shape(edge), self._samples)

        for edge, state in seeds:
            give(edge, state)
        ready = [next(iter(survey.edges))]
        while ready:
            node = ready.pop()
            edges = survey.edges[node]
            if (outputs := states.pop(node, None)) is not None:
                found = self._through(node, survey.families[node], edges, outputs)
                self.steps.append((node, outputs, found))
                for edge, carried in zip(edges, found, strict=False):
                    if edge[0] is not None:
                        give(edge, NO_GRADIENT if carried is None else carried)
            for child, _ in edges:
                users[child] -= 1
                if child is not None and not users[child]:
                    ready.append(child)

    def _through(
        self, node: Any, family: Family, edges: tuple[Edge, ...], outputs: dict[int, State]
    ) -> States:
        """The states of a node's inputs. It leaves out a site's weights, which get no gradient."""
        if family is Family.SAME_ORDER:
            return [outputs.get(0, UNPROVED)]
        if family is Family.SITE:
            return self._through_site(node, edges, outputs[0])
        if family is Family.LEAF:
            self.leaves[id(node.variable)] = outputs[0]
            return ()
        if family is Family.OPAQUE and node in self._survey.edges:
            self.opaque[node] = outputs
        kinds = {state for state in outputs.values() if state is not NO_GRADIENT}
        if not kinds:
            return [NO_GRADIENT] * len(edges)
        if COMMON in kinds or UNPROVED in kinds:
            return [COMMON if kinds == {COMMON} else UNPROVED] * len(edges)
        owners: Any = outputs
        if rule := AXIS_RULES.get(family):
            if len(outputs) == 1 and 0 in outputs:
                return self._by_axes(rule, node, edges, owners[0], 0)
            return self._by_axes_of_each(rule, node, family, edges, owners)
        try:
            return self._by_step(node, family, edges, owners)
        except PackedError:
            return [UNPROVED] * len(edges)
        except RuntimeError:
            # A nested, sparse or MKL-DNN tensor has no shape to read, or takes no dense gradient.
            if family is not Family.UNKNOWN:
                raise
            return [UNPROVED] * len(edges)

    def _by_step(self, node: Any, family: Family, edges: tuple[Edge, ...], outputs: Any) -> States:
        shapes = [like.shape for like in outputs_of(node)]
        owners = [outputs.get(number, NO_GRADIENT) for number in range(len(shapes))]
        step = Step(node, owners, shapes, list(map(_input_shape, edges)), self._samples)
        if all(shape is None for shape in step.inputs):
            return [None] * len(edges)
        return _RULES[family](step) if family in _RULES else self._without_rule(step, family)

    def _by_axes(
        self, rule: Any, node: Any, edges: tuple[Edge, ...], owners: Owners, number: int
    ) -> States:
        output, found = outputs_of(node)[number].shape, list[State | None]()
        for position, edge in enumerate(edges):
            shape = _input_shape(edge)
            if shape is None:
                found.append(None)
            elif owners.count == 1 or (shape == output and rule is _BROADCAST):
                found.append(owners)
            else:
                axes = rule(node, position, output, shape)
                found.append(ownership.mapped(owners, output, shape, axes, self._samples))
        return found

    def _by_axes_of_each(
        self, rule: Any, node: Any, family: Family, edges: tuple[Edge, ...], outputs: Any
    ) -> States:
        """For several outputs. Only a reduction's are alike: a norm's others are its statistics."""
        if family is not Family.REDUCTION:
            return [UNPROVED] * len(edges)
        state: State = NO_GRADIENT
        for number, owners in outputs.items():
            found = self._by_axes(rule, node, edges, owners, number)[0] or NO_GRADIENT
            state = ownership.joined(state, found, _shape(edges[0]), self._samples)
        return [state]

    def _without_rule(self, step: Step, family: Family) -> States:
        if family is Family.STRIDED:
            is_small = math.prod(step.inputs[0] or ()) <= LARGE_TABLE
            return unruled.probed(step, torch.device("cpu") if is_small else None)
        if family is Family.UNKNOWN and not self._survey.is_checkpointed:
            self.probed.append(step.node)
            return unruled.probed(step)
        # The probe does not check what lies inside a fallback site.
        is_inner = step.node not in self._survey.edges
        if family is Family.UNKNOWN or is_inner or step.node in self._refuted:
            return [UNPROVED] * len(step.inputs)
        states = unruled.guessed(step)
        for position, (state, shape) in enumerate(zip(states, step.inputs, strict=True)):
            if isinstance(state, Owners) and shape is not None:
                self.guesses.append(Guess(step.node, position, state, shape))
        return states

    def _through_site(self, site: Any, edges: tuple[Edge, ...], state: State) -> States:
        shape, rows = site.shape, range(site.row_axes)
        if 0 in shape:
            state = NO_GRADIENT
        elif isinstance(state, Owners) and state.axes(shape)[1] > site.row_axes:
            state = ownership.mapped(state, shape, shape, rows, self._samples)
        if self._declaration is not None and state is not COMMON and state is not NO_GRADIENT:
            state = self._with_declared(site, state, self._declaration.grid_for(site))
        self.sites[site] = state
        expands = type(site) is _EXPANSION
        if expands and site.direct:
            return ()
        if isinstance(state, Unowned) or state is NO_GRADIENT:
            return [state] * (1 if expands else site.first_weight)
        if type(site) is _FALLBACK:
            return self._through_inner_graph(site.call, state)
        if not expands:
            if (operand := _input_shape(edges[0])) is None:
                return [None]
            return [ownership.mapped(state, shape, operand, rows, self._samples)]
        # The operand is a weight, unless that has the samples' axes already.
        first, stop, _ = state.axes(shape)
        if site.padded[first:stop] != shape[first:stop]:
            return [COMMON]
        return [ownership.broadcast_from(state, shape, site.operand, self._samples)]

    def _through_inner_graph(self, call: fallback.Call | None, state: Owners) -> States:
        """A fallback site holds the graph of its function, whose leaves stand for its inputs."""
        if call is None or not call.inputs:
            return ()
        edge = torch.autograd.graph.get_gradient_edge(call.result)
        self._carry(graph.survey_from(edge.node), [((edge.node, edge.output_nr), state)])
        return [self.leaves.get(id(stand_in)) for stand_in in call.inputs]

    def _with_declared(self, site: SiteNode, state: State, declared: Tensor | None) -> State:
        """Gives the rows that the rules left shared to their declared owners."""
        if declared is None:
            return state
        whole = ownership.of_grid(declared, site.shape, self._samples)
        if not isinstance(state, Owners):
            self.declared[site] = declared.new_full([1] * declared.dim(), SHARED)
            return whole
        self.declared[site] = proved = state.grid(site.shape)
        if state.table is None:
            return state
        proved, declared = ownership.together(proved, declared)
        grid = torch.where(proved == SHARED, declared, proved)
        return ownership.like_one_of(ownership.of_grid(grid, site.shape, self._samples), state)
