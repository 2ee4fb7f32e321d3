"""Refuses a batch that is shuffled ahead of a model's first layer, which no gradient shows."""

from typing import Any

from fastdp._engine import graph, refusals
from fastdp._engine.graph import behind
from fastdp._engine.objective import Objective
from fastdp._engine.rows.layouts import Ragged
from fastdp._torch_compat import nodes
from fastdp._torch_compat.node_families import Family


def check_order(objective: Objective) -> None:
    """Refuses a site where data enters with one row for each sample, in another order.

    Each loss then has another sample's input, which no later site can show.
    """
    for site in objective.survey.sites:
        layout = site.layout
        if not (isinstance(layout, Ragged) and site.on_data) or getattr(site, "sorted", False):
            continue
        if len(layout.owners()) != layout.samples or set(layout.rows.counts) != {1}:
            continue
        if _is_first_on_data(objective, site) and not _adds_up_by_index(objective):
            raise objective.mixed(site.leaves[0], refusals.REORDERED)


def _is_first_on_data(objective: Objective, site: Any) -> bool:
    starts = [site]
    if not site.first_weight:
        # An expansion meets the data in the node that uses it.
        graph_edges = objective.survey.edges.items()
        starts = [node for node, edges in graph_edges if any(child is site for child, _ in edges)]
    made = nodes.creation_order
    return not any(
        getattr(node, "on_data", False) and made(node) < made(site) for node in behind(starts)
    )


def _adds_up_by_index(objective: Objective) -> bool:
    """Whether the losses are sums by an index, as of users, who may have one record each."""
    last = behind([objective.root.grad_fn], graph.inputs_until_sites)
    return any(
        objective.survey.families[node] in (Family.INDEX_ADD, Family.SCATTER)
        and list(nodes.outputs_of(node)[0].shape) == [objective.samples]
        for node in last
    )
