"""Decides where ordinary gradients stop and records take over.

A weight's gradient is a sum over samples, so it is cut off at its site. But the operand of an
expansion may be no weight at all: after `token.expand(B, d)`, each sample has rows of its own. Its
ordinary gradient passes on if every path from there to a parameter meets a site with a layout.
"""

from typing import Any, NamedTuple

from fastdp.clipping import expansion
from fastdp.clipping.graph import behind, is_compiled, operation
from fastdp.clipping.layouts import SILENT
from fastdp.clipping.objective import Objective
from fastdp.clipping.regrouping import GATHERS, SCATTERS
from fastdp.clipping.site import LEAF, is_site_node


class Cuts(NamedTuple):
    passing: set[Any]  # The expansions that pass their gradient on.
    chained: set[int]  # The ids of the parameters behind derived weights.


def _children(edges: Any) -> list[Any]:
    return [node for node, _ in edges if node is not None]


def _is_covered(head: Any, covered: set[Any]) -> bool:
    seen, waiting = {head}, [head]
    while waiting:
        node = waiting.pop()
        edges = node.next_functions
        if is_site_node(node):
            if node.layout is None:
                return False
            edges = () if node.on_data else edges[: node.first_weight]
        elif type(node) is LEAF or operation(node) in GATHERS | SCATTERS:
            return False
        children = set(_children(edges)) - seen - covered
        seen |= children
        waiting += children
    covered |= seen
    return True


def find_cuts(objective: Objective) -> Cuts:
    """The sites must have their layouts. Refuses a path to a parameter that no site guards."""
    if objective.samples == 0:
        return Cuts(set(), set(objective.reached))
    sites = objective.survey.sites
    if all(site.direct and site.on_data for site in sites):
        return Cuts(set(), set())
    passing, covered, heads, direct = set(), set[Any](), [], set()
    seen = {objective.root.grad_fn}
    waiting: list[Any] = list(seen)
    while waiting:
        node = waiting.pop()
        edges = node.next_functions
        if is_site_node(node):
            if node.layout is None:
                raise objective.mixed(node.leaves[0])
            if (
                type(node) is expansion.Expansion._backward_cls
                and node.layout is not SILENT
                and expansion.keeps_rows(node)
                and _is_covered(edges[0][0], covered)
            ):
                passing.add(node)
            else:
                weights, edges = _children(edges[node.first_weight :]), edges[: node.first_weight]
                heads += [weight for weight in weights if type(weight) is not LEAF]
        for child in _children(edges):
            if type(child) is not LEAF:
                if child not in seen:
                    seen.add(child)
                    waiting.append(child)
            elif is_compiled(node):
                direct.add(id(child.variable))
            elif id(child.variable) in objective.reached:
                raise objective.stray(child.variable)
    # If no data was seen at all, what looks like a chain may be computed from the batch.
    blind = objective.samples > 1 and not any(site.on_data for site in sites)
    chained = set()
    for node in behind(heads):
        if type(node) is LEAF:
            chained.add(id(node.variable))
        elif is_site_node(node) and (node.on_data or (blind and node.first_weight)):
            raise objective.mixed(node.leaves[0])
    return Cuts(passing, chained - direct)
