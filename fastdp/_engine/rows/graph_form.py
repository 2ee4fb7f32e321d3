"""Splits all that a proof reads of a graph into its *form*, which has no sizes, and its *facts*.

The form is the nodes in order, with their edges. The facts are their shapes and settings.
"""

from collections.abc import Hashable
from itertools import accumulate, chain
from operator import attrgetter
from typing import Any

from fastdp._engine.graph import Edge, Survey
from fastdp._engine.objective import Objective
from fastdp._engine.rows.axis_rules import AXIS_RULES
from fastdp._engine.rows.slice_rules import SLICE_RULES
from fastdp._engine.sites import broadcast, fallback
from fastdp._torch_compat.node_families import Family
from fastdp._torch_compat.nodes import node_type, outputs_of
from fastdp._torch_compat.saved_values import settings_reader

_RULED = {*AXIS_RULES, *SLICE_RULES}
# These read nothing of their own node: a view or a leaf just takes the state that it is given.
_PASSIVE = {Family.SAME_ORDER, Family.LEAF}
_FALLBACK, _EXPANSION = node_type(fallback.Opaque), node_type(broadcast.Expansion)
_shape_of, _operand_of = attrgetter("shape"), attrgetter("operand")
site_form = attrgetter("kind", "on_data", "row_axes", "first_weight")


def form_of(objective: Objective) -> Hashable:
    """A key that is equal only for graphs with the same nodes, edges, parameters and terms."""
    survey = objective.survey
    places: dict[Any, int] = dict(zip(survey.edges, range(len(survey.edges)), strict=True))
    # Nodes and the numbers of their outputs, in turn.
    ends = [*chain.from_iterable(chain(objective.terms(), *survey.edges.values()))]
    return (
        tuple(map(type, places)),
        tuple(survey.families.values()),
        tuple(map(len, survey.edges.values())),
        tuple(map(places.get, ends, ends)),
        tuple(map(id, survey.leaves)),
        tuple(map(site_form, survey.sites)),
        frozenset(map(places.get, objective.common_terms)),
    )


def has_only_facts(survey: Survey) -> bool:
    """Whether every node has a rule that reads no more than shapes and settings."""
    return all(map(_reads_facts, survey.edges, survey.families.values(), survey.edges.values()))


def _reads_facts(node: Any, family: Family, edges: tuple[Edge, ...]) -> bool:
    if family is Family.CONCATENATE:
        # The sizes of several inputs that need no gradient cannot be told from the others.
        return sum(child is None for child, _ in edges) <= 1
    if family is Family.SITE:
        return type(node) is not _FALLBACK
    return family in _PASSIVE or family in _RULED


class FactReader:
    """Reads the facts of the graphs of one form.

    Attributes:
        by_node: For each node, the indices of the facts that its rule may read.
    """

    def __init__(self, objective: Objective) -> None:
        survey = objective.survey
        edges, families = survey.edges, survey.families
        places = {node: place for place, node in enumerate(edges)}
        # The edges along which each active node carries a state.
        inputs = {node: edges[node] for node in edges if families[node] not in _PASSIVE}
        inputs.update((site, edges[site][: site.first_weight]) for site in survey.sites)
        read = {*inputs, *(child for child, _ in chain(objective.terms(), *inputs.values()))}
        shaped = [node for node in edges if node in read and families[node] is not Family.SITE]
        expansions = [site for site in survey.sites if type(site) is _EXPANSION]
        kinds: dict[Any, type] = {node: type(node) for node in edges if families[node] in _RULED}
        readers = {node: settings_reader(kind) for node, kind in kinds.items()}
        with_settings = [node for node in readers if readers[node] is not type]
        self._shaped = [places[node] for node in shaped]
        self._expansions = [places[site] for site in expansions]
        self._settings = [(readers[node], places[node]) for node in with_settings]
        self._counts = [len(outputs_of(node)) for node in shaped]

        starts = list(accumulate(self._counts, initial=0))
        shapes = dict(zip(shaped, map(range, starts, starts[1:]), strict=False))
        shapes.update((site, range(i, i + 1)) for i, site in enumerate(survey.sites, starts[-1]))
        first_other = starts[-1] + len(survey.sites)
        others = {node: [i] for i, node in enumerate(expansions + with_settings, first_other)}
        self.by_node: list[list[int]] = [[] for _ in edges]
        for node, carried in inputs.items():
            given = (shapes[child][number] for child, number in carried if child is not None)
            self.by_node[places[node]] = [*shapes[node], *others.get(node, ()), *given]

    def read(self, nodes: list[Any], sites: list[Any]) -> list[Any] | None:
        """The facts of a graph, or None if one of its nodes has another number of outputs."""
        outputs = list(map(outputs_of, map(nodes.__getitem__, self._shaped)))
        if list(map(len, outputs)) != self._counts:
            return None
        return [
            *map(_shape_of, chain(chain.from_iterable(outputs), sites)),
            *map(_operand_of, map(nodes.__getitem__, self._expansions)),
            *[read(nodes[place]) for read, place in self._settings],
        ]
