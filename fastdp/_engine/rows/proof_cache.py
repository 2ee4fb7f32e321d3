"""Reuses a proof for a graph of the same form, at any sizes. No result differs from a new proof's.

A model's layers are alike, so most steps of a proof repeat an earlier one: the same rule, facts and
states. If the facts that were equal still are, only the distinct steps need to be taken again. They
must give states that are equal where they were before, and then the rest would follow suit.
"""

from collections.abc import Hashable
from typing import Any, NamedTuple

from fastdp._engine.objective import Objective
from fastdp._engine.rows.boundary import Boundary, bearing_of
from fastdp._engine.rows.graph_form import FactReader, form_of, has_only_facts, site_form
from fastdp._engine.rows.layouts import Layout, Ragged
from fastdp._engine.rows.ownership import COMMON, NO_GRADIENT, Owners, State, is_same
from fastdp._engine.rows.proof import Proof, seeds_of
from fastdp._engine.rows.proved_rows import set_layout
from fastdp._engine.rows.tally import Tally
from fastdp._torch_compat.node_families import Family

# The most forms, and the most records of each. The oldest go.
_MOST_FORMS, _MOST_RECORDS = 16, 32
# The states that do not depend on sizes. They have the first numbers.
_FIXED: tuple[State, ...] = (NO_GRADIENT, COMMON)


def _value_of(state: State | None) -> Hashable | None:
    """What tells a state from others, or None if it is neither regular nor fixed."""
    if isinstance(state, Owners) and state.table is None:
        return state.inner, state.count
    state = NO_GRADIENT if state is None else state
    return state if state in _FIXED else None


def _is_regular(proof: Proof) -> bool:
    states = (state for _, _, found in proof.steps for state in found)
    return not proof.has_joined and None not in map(_value_of, states)


class _Step(NamedTuple):
    """A rule applied to the node at `place`, with each state given by its number."""

    place: int
    outputs: dict[int, int]
    inputs: list[int | None]  # None where there is no edge.


class _Replay:
    """The distinct steps of a proof whose states are all regular or fixed."""

    def __init__(self, objective: Objective, proof: Proof, reader: FactReader, facts: Any) -> None:
        survey, firsts = objective.survey, dict[Hashable, int]()
        # For each fact, the first that is equal to it.
        self._alike = [
            firsts.setdefault((type(fact), *fact) if isinstance(fact, list) else (fact,), index)
            for index, fact in enumerate(facts)
        ]
        numbers: dict[Hashable, int] = {state: number for number, state in enumerate(_FIXED)}

        def number_of(state: State | None) -> int:
            return numbers.setdefault(_value_of(state), len(numbers))

        self._seeds = [number_of(state) for _, state in seeds_of(objective)]
        places = {node: place for place, node in enumerate(survey.edges)}
        steps: dict[Hashable, _Step] = {}
        # For each node, the first that took the same step.
        models: dict[Any, int] = {}
        for node, outputs, found in proof.steps:
            family, place = survey.families[node], places[node]
            given = {output: number_of(state) for output, state in outputs.items()}
            if family is Family.SAME_ORDER or family is Family.LEAF:
                continue
            pairs = zip(survey.edges[node], found, strict=False)
            inputs = [None if child is None else number_of(state) for (child, _), state in pairs]
            kind: Hashable = node.name(), *[child is None for child, _ in survey.edges[node]]
            if family is Family.SITE:
                kind = kind, site_form(node), node.direct, node in objective.common_terms
            read = map(self._alike.__getitem__, reader.by_node[place])
            key: Any = type(node), kind, tuple(read), tuple(given.items())
            models[node] = steps.setdefault(key, _Step(place, given, inputs)).place
        self._steps, self._count = list(steps.values()), len(numbers)
        self._models = [models.get(site, places[site]) for site in survey.sites]
        nodes = list(places)
        self._bearings = {place: bearing_of(nodes[place]) for place in self._models}

    def layouts(self, objective: Objective, nodes: list[Any], facts: Any) -> list[Any] | None:
        """The layout of each site, or None if the graph needs a proof of its own."""
        if list(map(facts.__getitem__, self._alike)) != facts:
            return None
        states: list[Any] = [*_FIXED, *[None] * (self._count - len(_FIXED))]

        def agrees(number: int | None, state: State | None) -> bool:
            if number is None:
                return True
            state = NO_GRADIENT if state is None else state
            if states[number] is None and _value_of(state) is not None:
                states[number] = state
            return is_same(states[number], state)

        seeds = [state for _, state in seeds_of(objective)]
        if len(seeds) != len(self._seeds) or not all(map(agrees, self._seeds, seeds)):
            return None
        proof = Proof(objective, None, (), seeds=())
        for place, outputs, inputs in self._steps:
            found = proof.step(nodes[place], {key: states[one] for key, one in outputs.items()})
            if len(found) < len(inputs) or not all(map(agrees, inputs, found)):
                return None
        tally = Tally((), objective.samples, ())
        for place, bearing in self._bearings.items():
            site = nodes[place]
            if not set_layout(site, proof.sites.get(site), tally, objective):
                return None
            if isinstance(site.layout, Ragged) or bearing_of(site) != bearing:
                return None
        return [nodes[place].layout for place in self._models]


class _Record:
    """What a proof found, with the facts of the last graph that it was used for."""

    def __init__(
        self, facts: Any, sites: list[Any], boundary: Boundary, replay: _Replay | None
    ) -> None:
        self.facts, self.replay = facts, replay
        self.layouts: list[Layout | None] = [site.layout for site in sites]
        self.passing = [place for place, site in enumerate(sites) if site in boundary.passing]
        self.chained = boundary.chained


class Lookup:
    """One graph's part of a `ProofCache`."""

    def __init__(
        self, objective: Objective, reader: FactReader, facts: Any, records: list[_Record]
    ) -> None:
        self._objective, self._reader, self._records = objective, reader, records
        self._facts = [*facts, objective.samples]

    def recall(self) -> Boundary | None:
        """Sets the sites' layouts and returns the boundary, if an earlier proof holds."""
        record, sites = self._matching(), self._objective.survey.sites
        if record is None:
            return None
        for site, layout in zip(sites, record.layouts, strict=True):
            site.layout = layout
        return Boundary({sites[place] for place in record.passing}, record.chained)

    def keep(self, proof: Proof, boundary: Boundary) -> None:
        """Records a proof that gave every site its layout."""
        sites = self._objective.survey.sites
        if not any(isinstance(site.layout, Ragged) for site in sites):
            replay = None
            if _is_regular(proof):
                replay = _Replay(self._objective, proof, self._reader, self._facts)
            self._records.insert(0, _Record(self._facts, sites, boundary, replay))
            del self._records[_MOST_RECORDS:]

    def _matching(self) -> _Record | None:
        objective, facts = self._objective, self._facts
        for record in self._records:
            if record.facts == facts:
                return record
        nodes = list(objective.survey.edges)
        for record in self._records:
            if record.replay and (layouts := record.replay.layouts(objective, nodes, facts)):
                record.facts, record.layouts = facts, layouts
                return record
        return None


class ProofCache:
    """The proofs of some recent graphs, by their form."""

    def __init__(self) -> None:
        self._forms: dict[Hashable, tuple[FactReader | None, list[_Record]]] = {}

    def look_up(self, objective: Objective) -> Lookup | None:
        """Returns None for a graph whose proof reads more than facts, and is never reused."""
        survey = objective.survey
        if len(objective.reached) < len(survey.leaves) or not objective.is_regular:
            return None
        form = form_of(objective)
        if (known := self._forms.get(form)) is None:
            if len(self._forms) == _MOST_FORMS:
                del self._forms[next(iter(self._forms))]
            reader = FactReader(objective) if has_only_facts(survey) else None
            known = self._forms[form] = reader, []
        reader, records = known
        if reader is None:
            return None
        if (facts := reader.read(list(survey.edges), survey.sites)) is None:
            del self._forms[form]
            return self.look_up(objective)
        return Lookup(objective, reader, facts, records)
