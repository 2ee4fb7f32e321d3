"""Decides where ordinary gradients stop and sample grads take over.

A weight's gradient is a sum over samples, so it is cut off at its site. But the operand of an
expansion may be no weight at all: after `token.expand(B, d)`, each sample has rows of its own. Its
ordinary gradient passes on if every path from there to a parameter meets a site with a layout.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from fastdp._engine import refusals
from fastdp._engine.graph import Edge, behind, is_site_node, walk
from fastdp._engine.objective import Objective
from fastdp._engine.rows.layouts import SILENT
from fastdp._engine.sites import broadcast
from fastdp._torch_compat.nodes import LEAF, is_compiled, node_type


class Boundary(NamedTuple):
    """Where ordinary gradients stop in one graph, if that is not simply at every site."""

    passing: set[Any]  # The expansions that pass their gradient on.
    chained: set[int]  # The ids of the parameters behind derived weights.


def _children(edges: Any) -> list[Any]:
    return [node for node, _ in edges if node is not None]


def _is_covered(head: Any, covered: set[Any]) -> bool:
    """Whether every path from `head` meets a site with a layout. `covered` caches such nodes."""

    def follow(node: Any) -> Sequence[Edge] | None:
        if node in covered:
            return ()
        if is_site_node(node):
            if node.layout is None:
                return None
            return () if node.on_data else node.next_functions[: node.first_weight]
        return None if type(node) is LEAF else node.next_functions

    visited = walk([head], follow)
    covered.update(visited or ())
    return visited is not None


def _expands_own_rows(site: Any) -> bool:
    is_expansion = type(site) is node_type(broadcast.Expansion)
    return is_expansion and site.layout is not SILENT and broadcast.keeps_rows(site)


def bearing_of(site: Any) -> bool | None:
    """All that the boundary depends on of a site's layout."""
    return None if site.layout is None else _expands_own_rows(site)


def find_boundary(objective: Objective) -> Boundary:
    """Finds it, once the sites have layouts. Refuses a path to a parameter that has no site."""
    if objective.samples == 0:
        return Boundary(set(), set(objective.reached))
    sites = objective.survey.sites
    if all(site.direct and site.on_data for site in sites):
        return Boundary(set(), set())
    passing, covered, heads, direct = set(), set[Any](), list[Any](), set()

    def follow(node: Any) -> Sequence[Edge]:
        """Goes where ordinary gradients do."""
        edges = node.next_functions
        if is_site_node(node):
            if node.layout is None:
                raise objective.mixed(node.leaves[0], refusals.SHARED_RESULT)
            if _expands_own_rows(node) and _is_covered(edges[0][0], covered):
                passing.add(node)
            else:
                weights, edges = _children(edges[node.first_weight :]), edges[: node.first_weight]
                heads.extend(weight for weight in weights if type(weight) is not LEAF)
        for leaf in (child.variable for child in _children(edges) if type(child) is LEAF):
            if is_compiled(node):
                direct.add(id(leaf))
            elif id(leaf) in objective.reached:
                raise objective.stray(leaf)
        return edges

    behind([objective.root.grad_fn], follow)
    # If no data was seen at all, what looks like a chain may be computed from the batch.
    blind = objective.samples > 1 and not any(site.on_data for site in sites)
    chained = set()
    for node in behind(heads):
        if type(node) is LEAF:
            chained.add(id(node.variable))
        elif is_site_node(node) and (node.on_data or (blind and node.first_weight)):
            raise objective.mixed(node.leaves[0], refusals.BECOMES_WEIGHT)
    return Boundary(passing, chained - direct)
