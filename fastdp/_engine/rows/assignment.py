"""Gives every site its layout: from memory where that is safe, and else from the probe."""

from collections import Counter
from collections.abc import Hashable
from typing import Any, NamedTuple

from torch import Tensor

from fastdp._engine import graph, refusals
from fastdp._engine.graph import behind
from fastdp._engine.objective import Objective
from fastdp._engine.parameters import Slot
from fastdp._engine.rows import layouts
from fastdp._engine.rows.boundary import Boundary, find_boundary
from fastdp._engine.rows.group_testing import Reading
from fastdp._engine.rows.layouts import SILENT, Layout, Pattern, Regular
from fastdp._engine.rows.probe import CompiledSite, ProbePass, compiled_key, layout_of, probe
from fastdp._engine.rows.reindexing import Reindexing
from fastdp._engine.sample_grads.base import SampleGrad
from fastdp._engine.sites.contract import SiteNode
from fastdp._torch_compat import nodes
from fastdp.errors import FastDPError


class AssignedRows(NamedTuple):
    """A graph in which every site has its layout."""

    objective: Objective
    boundary: Boundary
    # Sites in compiled graphs have no node to hold a layout, so they ask during the pass.
    assigner: "RowAssigner"


class RowAssigner:
    """Remembers the layouts that one clipper's probes have found."""

    def __init__(self) -> None:
        self._links: set[tuple[object, object]] = set()
        self._largest_batch = 0
        # By key: the patterns that no probe has ruled out, for the sites that keep their layout.
        self._patterns: dict[Hashable, set[Pattern]] = {}
        self._remembered: set[Hashable] = set()
        # The keys of sites in chains, and of those that had no gradient to show.
        self._chained: set[Hashable] = set()
        self._silent: set[Hashable] = set()
        # Compiled sites that are not proven, with the layout to assume meanwhile.
        self._assumed: dict[Hashable, tuple[Slot, set[Pattern]]] = {}
        # Zero weights, which let no gradient through.
        self._blocking: set[Slot] = set()

    def assign_rows(self, objective: Objective) -> AssignedRows:
        """Sets the `layout` of each site, or refuses a graph that cannot be clipped exactly."""
        objective.check_leaves()
        is_new = not objective.survey.links <= self._links
        if is_new:
            graph.refuse_reentrant_checkpoints(objective.survey)
        self._set_layouts(objective, is_new)
        return AssignedRows(objective, find_boundary(objective), self)

    def _set_layouts(self, objective: Objective, is_new: bool) -> None:
        """Gives each site its remembered layout, and probes those that have none."""
        sites, samples = objective.survey.sites, objective.samples
        if samples < 2:
            for site in sites:
                empty = samples == 0 or 0 in site.shape
                site.layout = SILENT if empty else Regular(0, 1, 1, site.shape[0])
            return
        # A small batch can hide mixing that a much larger one shows.
        if is_new or samples > 2 * self._largest_batch or self._is_unblocked(objective):
            self._probe(objective, sites, None)
            self._links |= objective.survey.links
            self._largest_batch = max(self._largest_batch, samples)
            return
        doubtful = [site for site in sites if not self._recall(site, samples)]
        if not (doubtful or self._assumed):
            return
        assumed = {key: slot for key, (slot, _) in self._assumed.items()}
        assumed = {
            key: slot for key, slot in assumed.items() if id(slot.parameter) in objective.reached
        }
        leaves = {id(leaf): leaf for site in doubtful for leaf in site.leaves}
        leaves.update((id(slot.parameter), slot.parameter) for slot in assumed.values())
        keys = {site.key for site in doubtful} | assumed.keys()
        if keys <= self._silent:
            answers = ProbePass(objective).run(None, list(leaves.values())) if keys else {}
            if all(answer.is_silent for site, answer in answers.items() if site.key in keys):
                for site in doubtful:
                    site.layout = SILENT
                return
        self._probe(objective, doubtful, list(leaves.values()))

    def compiled_layout(
        self, objective: Objective, parameter: Tensor, sample_grad: SampleGrad, grads: Tensor
    ) -> Layout:
        """The layout of a compiled site, which is too late to probe once its pass is running."""
        if objective.samples == 0 or not grads.numel():
            return SILENT
        if objective.samples == 1:
            return Regular(0, 1, 1, len(grads))
        key = compiled_key(parameter, sample_grad, grads)
        if key in self._silent and len(grads) != objective.samples:
            return SILENT
        patterns = self._assumed[key][1] if key in self._assumed else self._patterns.get(key, set())
        if len(patterns) > 1 and Pattern(0, 1, 0) in patterns and Pattern(0, 0, 1) not in patterns:
            # It is too late to probe, and a sample's rows that lay together are taken to stay so.
            patterns = {Pattern(0, 1, 0)}
        fits = sorted(filter(None, (p.fit(grads.shape, objective.samples) for p in patterns)))
        if not fits or fits[0] != fits[-1]:
            self._links.clear()
            raise FastDPError(
                f"In the compiled layer of parameter {objective.slot(parameter).name!r}, the rows "
                f"{list(grads.shape)} do not follow a known layout for {objective.samples} "
                "samples. Run the step again, or leave this layer out of torch.compile."
            )
        return fits[0]

    def _recall(self, site: SiteNode, samples: int) -> bool:
        """Sets the site's layout from memory. Returns False if it must be probed instead."""
        site.layout = None
        if 0 in site.shape:
            site.layout = SILENT
        elif site.key in self._remembered:
            site.layout = layouts.only_fit(self._patterns[site.key], site.shape, samples)
        return site.layout is not None or site.key in self._chained

    def _is_unblocked(self, objective: Objective) -> bool:
        """Whether a weight has moved whose zeros hid the sites behind it from the last probe."""
        present = (slot for slot in self._blocking if id(slot.parameter) in objective.reached)
        return not all(slot.is_zero() for slot in present)

    def _probe(
        self, objective: Objective, wanted: list[SiteNode], leaves: list[Tensor] | None
    ) -> None:
        """Probes the `wanted` sites, whose parameters are `leaves`, and sets their layouts."""
        readings = probe(objective, leaves)
        for site in wanted:
            site.layout = SILENT if site.on_data or 0 in site.shape else None
        for site, reading in readings.items():
            if not isinstance(site, CompiledSite):
                site.layout = layout_of(site, reading)
        self._check_entries(objective, readings)
        self._remember(objective, wanted, readings, anew=leaves is None)

    def _check_entries(self, objective: Objective, readings: dict[Any, Reading]) -> None:
        """Checks the sites where data enters, which no other site can vouch for."""
        sites: list[Any] = objective.survey.sites
        sites = [site for site in sites if site.on_data and site.layout is not SILENT]
        for site in sites:
            if site not in readings or readings[site].regular or getattr(site, "sorted", False):
                continue
            # The samples in another order: each loss then has another sample's input.
            shuffled = (
                readings[site].owners_seen == site.shape[site.layout.axis] == objective.samples
            )
            if shuffled and sum(getattr(one, "on_data", False) for one in behind([site])) == 1:
                raise objective.mixed(site.leaves[0], refusals.REORDERED)
        first = min(sites, key=nodes.creation_order, default=None)
        if first is not None and first in readings and first.key not in self._remembered:
            objective.check_anchor(first)

    def _remember(
        self, objective: Objective, wanted: list[SiteNode], readings: dict[Any, Reading], anew: bool
    ) -> None:
        """Sorts the probed sites by what later steps may assume of them."""
        reindexing = Reindexing(objective.root, objective.samples)
        by_key: dict[Hashable, list[Any]] = {site.key: [] for site in wanted}
        for site in readings:
            by_key.setdefault(site.key, []).append(site)
        # No gradient at all, not even zeros, comes to a site that lies behind another's weight.
        unreached = {site.key for site in wanted if not site.on_data and 0 not in site.shape}
        unreached -= {site.key for site in readings}
        uses = Counter(id(leaf) for site in readings for leaf in site.leaves)
        for key, sites in by_key.items():
            self._assumed.pop(key, None)
            for memory in (self._remembered, self._chained, self._silent):
                memory.discard(key)
            if not sites and key in unreached:
                self._chained.add(key)
            elif all(not readings[site].owners_seen and readings[site].layout for site in sites):
                self._silent.add(key)
            elif all(not site.on_data and site.layout in (None, SILENT) for site in sites):
                self._chained.add(key)
            else:
                self._learn(key, [(site, readings[site]) for site in sites], reindexing)
        for site, reading in readings.items():
            if isinstance(site, CompiledSite):
                site.slot.shared |= uses[id(site.slot.parameter)] > 1
                if site.key not in self._remembered:
                    assumed = layouts.patterns_of(reading.regular[0]) if reading.regular else set()
                    self._assumed[site.key] = site.slot, assumed
        if anew:
            reached = set(objective.reached.values())
            zero = {slot for slot in reached if slot.is_weight and slot.is_zero()}
            self._blocking = self._blocking - reached | zero

    def _learn(
        self, key: Hashable, found: list[tuple[Any, Reading]], reindexing: Reindexing
    ) -> None:
        """Narrows a key's patterns, and trusts them if they are unambiguous and not reindexed."""
        patterns = set.intersection(
            *(set().union(*map(layouts.patterns_of, reading.regular)) for _, reading in found)
        )
        # A site that has contradicted itself is left with none, and is probed in every step.
        self._patterns[key] = patterns & self._patterns.get(key, patterns)
        if not self._patterns[key] or any(len(reading.regular) != 1 for _, reading in found):
            return
        if max(reading.owners_seen for _, reading in found) > 1 and not any(
            reindexing.follows_compiled_graphs()
            if isinstance(site, CompiledSite)
            else reindexing.follows(site, site.shape[reading.regular[0].axis])
            for site, reading in found
        ):
            self._remembered.add(key)
