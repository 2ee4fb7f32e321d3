"""The probe: backward passes for halves of the batch, which show whose each row is.

`group_testing` chooses the halves and decodes the answers.
"""

from collections import Counter
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from fastdp._engine import refusals
from fastdp._engine.graph import Edge
from fastdp._engine.objective import Objective
from fastdp._engine.parameters import Slot
from fastdp._engine.rows.group_testing import Answer, Reading, halves, repeats
from fastdp._engine.rows.layouts import SILENT, Layout, Ragged
from fastdp._engine.sample_grads.base import SampleGrad
from fastdp._engine.sites.contract import SiteNode, Visit
from fastdp.errors import FastDPError


class CompiledSite(NamedTuple):
    """Stands for a site that has no node. Its sample grads come with axis 0 as the rows."""

    key: Hashable
    occurrence: int
    shape: tuple[int, ...]
    slot: Slot
    on_data: bool = True

    @property
    def leaves(self) -> tuple[Tensor]:
        return (self.slot.parameter,)


def compiled_key(parameter: Tensor, sample_grad: SampleGrad, grads: Tensor) -> Hashable:
    """Identifies a compiled site from step to step, as `SiteNode.key` does for others."""
    return id(parameter), type(sample_grad), grads.dim()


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

    def deliver(self, edge: Edge, sample_grad: SampleGrad) -> None:
        raise AssertionError("the probe asks for no sample grads")

    def deliver_compiled(self, parameter: Tensor, sample_grad: SampleGrad, grads: Tensor) -> None:
        key = compiled_key(parameter, sample_grad, grads)
        self._counts[key] += 1
        site = CompiledSite(key, self._counts[key], grads.shape, self._objective.slot(parameter))
        if grads.numel():
            self._answers[site] = Answer.of(grads, 1)

    def arrive(self, parameter_id: int, grad: Tensor | None) -> None:
        """The pass that follows refuses a stray gradient."""

    def run(self, only: Tensor | None, leaves: Sequence[Tensor] | None) -> dict[Any, Answer]:
        """Runs backward for the samples in `only`, as far as `leaves` need. None means all."""
        self._objective.backward(self, only=only, leaves=leaves)
        return self._answers


def probe(objective: Objective, leaves: Sequence[Tensor] | None) -> dict[Any, Reading]:
    """Returns the possible layouts of each site on the way to `leaves`, or to all parameters."""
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
        raise refusals.outside_the_model(foreign)
    return readings


def _read(objective: Objective, site: Any, found: list[Answer | None], masks: Tensor) -> Reading:
    """Decodes one site's answers. Refuses a site on data whose rows have no single owners."""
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
        error = objective.mixed(parameter, refusals.MIXED_LATER)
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


def layout_of(site: SiteNode, reading: Reading) -> Layout | None:
    """The layout to use in this step, or None if the samples share the site's rows."""
    if not reading.owners_seen and isinstance(reading.ragged, Ragged):
        # Rows of NaN answer no probe, yet their samples' norms should show them.
        return reading.regular[0] if not reading.finite and len(reading.regular) == 1 else SILENT
    # Without sample data behind them, rows with one owner each are a coincidence of this batch.
    return reading.layout if site.on_data or reading.regular else None
