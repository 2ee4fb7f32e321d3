"""Gives every site its layout: from memory, or by running backward for halves of the batch."""

from collections import Counter
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from fastdp.clipping import layouts
from fastdp.clipping.answers import Answer, Reading, halves, repeats
from fastdp.clipping.graph import behind
from fastdp.clipping.layouts import SILENT, Layout, Pattern, Ragged, Regular
from fastdp.clipping.objective import Objective, outside_the_model
from fastdp.clipping.records import Record
from fastdp.clipping.regrouping import Regrouping
from fastdp.clipping.site import Edge, SiteNode, Visit
from fastdp.clipping.slots import Slot
from fastdp.errors import FastDPError


class CompiledSite(NamedTuple):
    """Stands for a site that has no node. Its records come with axis 0 as the rows."""

    key: Hashable
    occurrence: int
    shape: tuple[int, ...]
    slot: Slot
    on_data: bool = True

    @property
    def leaves(self) -> tuple[Tensor]:
        return (self.slot.parameter,)


def _compiled_key(parameter: Tensor, record: Record, grads: Tensor) -> Hashable:
    return id(parameter), type(record), grads.dim()


class ProbePass:
    """Notes which rows have a gradient, also in what may turn out to be a chain."""

    last = False

    def __init__(self, objective: Objective) -> None:
        self._objective = objective
        self._answers: dict[Any, Answer] = {}
        self._counts: Counter[Hashable] = Counter()

    def visit(self, site: SiteNode, grads: Tensor | None) -> Visit:
        if grads is not None and grads.numel():
            self._answers[site] = Answer.of(grads, site.row_axes)
        return Visit(grads)

    def passes_on(self, site: SiteNode) -> bool:
        return True

    def deliver(self, edge: Edge, record: Record) -> None:
        raise AssertionError("the probe asks for no records")

    def deliver_compiled(self, parameter: Tensor, record: Record, grads: Tensor) -> None:
        key = _compiled_key(parameter, record, grads)
        self._counts[key] += 1
        site = CompiledSite(key, self._counts[key], grads.shape, self._objective.slot(parameter))
        if grads.numel():
            self._answers[site] = Answer.of(grads, 1)

    def arrive(self, parameter_id: int, grad: Tensor | None) -> None:
        """The pass that follows refuses a stray gradient."""

    def run(self, only: Tensor | None, leaves: Sequence[Tensor] | None) -> dict[Any, Answer]:
        self._objective.backward(self, only=only, leaves=leaves)
        return self._answers


class Prover:
    """Remembers what has been proven, and probes whatever a batch has beyond that."""

    def __init__(self) -> None:
        self._links: set[tuple[object, object]] = set()
        self._largest_batch = 0
        # By key: the patterns that no probe has ruled out, for the sites that keep their layout.
        self._patterns: dict[Hashable, set[Pattern]] = {}
        self._proven: set[Hashable] = set()
        # The keys of sites in chains, and of those that had no gradient to show.
        self._chained: set[Hashable] = set()
        self._silent: set[Hashable] = set()
        # Compiled sites that are not proven, with the layout to assume meanwhile.
        self._assumed: dict[Hashable, tuple[Slot, set[Pattern]]] = {}
        # Zero weights, which let no gradient through.
        self._blocking: set[Slot] = set()

    def covers(self, objective: Objective) -> bool:
        """Whether a graph like this one has been probed."""
        return objective.survey.links <= self._links

    def prove(self, objective: Objective) -> None:
        sites, samples = objective.survey.sites, objective.samples
        if samples < 2:
            for site in sites:
                empty = samples == 0 or 0 in site.shape
                site.layout = SILENT if empty else Regular(0, 1, 1, site.shape[0])
            return
        # A small batch can hide mixing that a much larger one shows.
        if not self.covers(objective) or samples > 2 * self._largest_batch or self._woke(objective):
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
        self, objective: Objective, parameter: Tensor, record: Record, grads: Tensor
    ) -> Layout:
        if objective.samples == 0 or not grads.numel():
            return SILENT
        if objective.samples == 1:
            return Regular(0, 1, 1, len(grads))
        key = _compiled_key(parameter, record, grads)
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
        site.layout = None
        if 0 in site.shape:
            site.layout = SILENT
        elif site.key in self._proven:
            site.layout = layouts.only_fit(self._patterns[site.key], site.shape, samples)
        return site.layout is not None or site.key in self._chained

    def _woke(self, objective: Objective) -> bool:
        present = (slot for slot in self._blocking if id(slot.parameter) in objective.reached)
        return not all(slot.is_zero() for slot in present)

    def _probe(
        self, objective: Objective, wanted: list[SiteNode], leaves: list[Tensor] | None
    ) -> None:
        masks = halves(objective.samples)
        passes, foreign = [], None
        for only in masks:
            passes.append(ProbePass(objective).run(only, leaves))
            for leaf, grad in objective.input_grads:
                if grad[~only].nan_to_num(0, 0, 0).any():
                    foreign = leaf
        readings: dict[Any, Reading] = {}
        for site in reversed(dict.fromkeys(site for answers in passes for site in answers)):
            readings[site] = _read(objective, site, [found.get(site) for found in passes], masks)
        if foreign is not None:
            raise outside_the_model(foreign)
        for site in wanted:
            site.layout = SILENT if site.on_data or 0 in site.shape else None
        for site, reading in readings.items():
            if not isinstance(site, CompiledSite):
                site.layout = _layout(site, reading)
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
            if shuffled and not any(getattr(one, "on_data", False) for one in behind([site])[1:]):
                raise objective.mixed(site.leaves[0])
        first = min(sites, key=lambda site: site._sequence_nr(), default=None)
        if first is not None and first in readings and first.key not in self._proven:
            objective.check_anchor(first)

    def _remember(
        self, objective: Objective, wanted: list[SiteNode], readings: dict[Any, Reading], anew: bool
    ) -> None:
        regrouping = Regrouping(objective.root, objective.samples)
        by_key: dict[Hashable, list[Any]] = {site.key: [] for site in wanted}
        for site in readings:
            by_key.setdefault(site.key, []).append(site)
        # No gradient at all, not even zeros, comes to a site that lies behind another's weight.
        unreached = {site.key for site in wanted if not site.on_data and 0 not in site.shape}
        unreached -= {site.key for site in readings}
        uses = Counter(id(leaf) for site in readings for leaf in site.leaves)
        for key, sites in by_key.items():
            self._assumed.pop(key, None)
            for memory in (self._proven, self._chained, self._silent):
                memory.discard(key)
            if not sites and key in unreached:
                self._chained.add(key)
            elif all(not readings[site].owners_seen and readings[site].layout for site in sites):
                self._silent.add(key)
            elif all(not site.on_data and site.layout in (None, SILENT) for site in sites):
                self._chained.add(key)
            else:
                self._learn(key, [(site, readings[site]) for site in sites], regrouping)
        for site, reading in readings.items():
            if isinstance(site, CompiledSite):
                site.slot.shared |= uses[id(site.slot.parameter)] > 1
                if site.key not in self._proven:
                    assumed = layouts.patterns_of(reading.regular[0]) if reading.regular else set()
                    self._assumed[site.key] = site.slot, assumed
        if anew:
            reached = set(objective.reached.values())
            zero = {slot for slot in reached if slot.is_weight and slot.is_zero()}
            self._blocking = self._blocking - reached | zero

    def _learn(
        self, key: Hashable, found: list[tuple[Any, Reading]], regrouping: Regrouping
    ) -> None:
        patterns = set.intersection(
            *(set().union(*map(layouts.patterns_of, reading.regular)) for _, reading in found)
        )
        # A site that has contradicted itself is left with none, and is probed in every step.
        self._patterns[key] = patterns & self._patterns.get(key, patterns)
        if not self._patterns[key] or any(len(reading.regular) != 1 for _, reading in found):
            return
        if max(reading.owners_seen for _, reading in found) > 1 and not any(
            regrouping.follows_compiled_graphs()
            if isinstance(site, CompiledSite)
            else regrouping.follows(site, site.shape[reading.regular[0].axis])
            for site, reading in found
        ):
            self._proven.add(key)


def _read(objective: Objective, site: Any, found: list[Answer | None], masks: Tensor) -> Reading:
    some = next(answer for answer in found if answer is not None)
    nothing = Answer([rows & False for rows in some.rows], some.excerpt * 0, True)
    answers = [answer or nothing for answer in found]
    reading = Reading.of(answers, masks)
    if not site.on_data:
        return reading
    parameter = site.leaves[0]
    if isinstance(site, CompiledSite) and reading.owners_seen and not reading.regular:
        reading = reading._replace(ragged=None)
    if reading.layout is None:
        error = objective.mixed(parameter)
        if isinstance(site, CompiledSite):
            raise FastDPError(f"{error} Under torch.compile, a layer's rows must be batch-first.")
        raise error
    if not repeats(answers, masks, site.shape, reading.layout):
        raise FastDPError(
            f"The gradient at the layer of parameter {objective.slot(parameter).name!r} differs "
            "from one backward pass to the next, as with dropout under "
            "checkpoint(preserve_rng_state=False), or an autograd.Function that overwrites what it "
            "saved. Make its backward repeatable."
        )
    return reading


def _layout(site: SiteNode, reading: Reading) -> Layout | None:
    if not reading.owners_seen and isinstance(reading.ragged, Ragged):
        # Rows of NaN answer no probe, yet their samples' norms should show them.
        return reading.regular[0] if not reading.finite and len(reading.regular) == 1 else SILENT
    # Without sample data behind them, rows with one owner each are a coincidence of this batch.
    return reading.layout if site.on_data or reading.regular else None
