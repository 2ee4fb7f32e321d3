"""Reuses a proof for a graph that is the same in all that the rules read: no result differs.

That leaves out any graph with indices, or with a node that has no rule.
"""

from collections.abc import Hashable
from typing import Any, NamedTuple

from fastdp._engine.objective import Objective
from fastdp._engine.rows.axis_rules import AXIS_RULES
from fastdp._engine.rows.boundary import Boundary
from fastdp._engine.rows.layouts import Layout, Ragged
from fastdp._engine.rows.slice_rules import SLICE_RULES
from fastdp._engine.sites.fallback import Opaque
from fastdp._torch_compat.node_families import Family
from fastdp._torch_compat.nodes import node_type, outputs_of
from fastdp._torch_compat.saved_values import settings_reader

_SITE, _LEAF, _PLAIN, _CONCATENATE = Family.SITE, Family.LEAF, Family.SAME_ORDER, Family.CONCATENATE
_RULED, _FALLBACK = {*AXIS_RULES, *SLICE_RULES}, node_type(Opaque)
# Poisson sampling and padding bring new sizes, so the oldest entries go.
_MOST_ENTRIES = 64


def key_of(objective: Objective) -> Hashable | None:
    """The nodes in order, with their edges, shapes and settings. None if rules would read more."""
    survey = objective.survey
    if len(objective.reached) < len(survey.leaves):
        return None
    places = {node: place for place, node in enumerate(survey.edges)}
    places[None] = -1
    parts: list[Any] = [objective.samples, *[(places[node], n) for node, n in objective.terms()]]
    for (node, edges), family in zip(survey.edges.items(), survey.families.values(), strict=True):
        kind: type = type(node)
        if family is _PLAIN:
            details: Any = None
        elif family is _LEAF:
            details = id(node.variable)
        elif family is _SITE and kind is not _FALLBACK:
            details = node.key, node.row_axes, getattr(node, "operand", None)
        elif family in _RULED:
            details = settings_reader(kind)(node)
            # The sizes of several inputs that need no gradient cannot be told from the others.
            if family is _CONCATENATE and sum(child is None for child, _ in edges) > 1:
                return None
        else:
            return None
        # A kind, which is no number, marks where each node starts.
        parts += kind, family, details
        for like in outputs_of(node):
            parts.append(tuple(like.shape))
        for child, number in edges:
            parts += places[child], number
    return tuple(parts)


class _Entry(NamedTuple):
    layouts: list[Layout | None]
    passing: list[int]  # Places among the sites.
    chained: set[int]


class ProofCache:
    """The layouts and the boundary of some recent graphs, each under its `key_of`."""

    def __init__(self) -> None:
        self._entries: dict[Hashable, _Entry] = {}

    def recall(self, key: Hashable | None, sites: list[Any]) -> Boundary | None:
        """Sets the sites' layouts and returns the boundary, if it has them."""
        entry = self._entries.get(key)
        if entry is None:
            return None
        for site, layout in zip(sites, entry.layouts, strict=True):
            site.layout = layout
        return Boundary({sites[place] for place in entry.passing}, entry.chained)

    def keep(self, key: Hashable | None, sites: list[Any], boundary: Boundary) -> None:
        """Notes the layouts of sites that are all proved."""
        layouts = [site.layout for site in sites]
        if key is None or any(isinstance(layout, Ragged) for layout in layouts):
            return
        if len(self._entries) == _MOST_ENTRIES:
            del self._entries[next(iter(self._entries))]
        passing = [place for place, site in enumerate(sites) if site in boundary.passing]
        self._entries[key] = _Entry(layouts, passing, boundary.chained)
