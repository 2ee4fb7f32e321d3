"""The probe: backward passes for halves of the batch, which show whose each row is.

It finds the layouts that no proof gave, and checks those that rest on a guess or a declaration.
`group_testing` chooses the halves and decodes the answers.
"""

import contextlib
import functools
from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor

from fastdp._engine import refusals
from fastdp._engine.graph import Edge
from fastdp._engine.objective import Objective
from fastdp._engine.rows import layouts, ownership
from fastdp._engine.rows.compiled import CompiledSite, CompiledSites
from fastdp._engine.rows.group_testing import Answer, Reading, halves, repeats
from fastdp._engine.rows.layouts import SILENT, Layout, Ragged
from fastdp._engine.rows.proof import Guess
from fastdp._engine.sample_grads.base import SampleGrad
from fastdp._engine.sites.contract import SiteNode, Visit, Work
from fastdp.errors import FastDPError


def has_gradient(grads: Tensor, where: Tensor | None = None) -> bool:
    """Whether there is any, in the elements that are True in `where`. NaN shows nothing."""
    found = grads.nan_to_num(0, 0, 0) != 0
    return bool((found if where is None else found & where.to(found.device)).any())


class PlainPass:
    """A pass that makes no sample grads. Gradients flow on, also into what may be a chain."""

    last = False

    def visit(self, site: SiteNode, grads: Tensor | None) -> Visit:
        return Visit(grads)

    def postpones(self, site: SiteNode, work: Work, tensors: tuple[Tensor, ...]) -> bool:
        return False

    def passes_on(self, site: SiteNode) -> bool:
        return not site.direct

    def deliver(self, edge: Edge, sample_grad: SampleGrad) -> None:
        raise AssertionError("this pass asks for no sample grads")

    def deliver_compiled(self, parameter: Tensor, sample_grad: SampleGrad, grads: Tensor) -> None:
        """A compiled graph delivers whether or not it is asked to."""

    def arrive(self, parameter_id: int, grad: Tensor | None) -> None:
        """The pass that follows refuses a stray gradient."""


class Probe(PlainPass):
    """Runs the passes as it is made, as far as `leaves` need. None means all parameters.

    It reads the sites in `unproved` and the compiled ones. It checks the layouts of the sites in
    `claimed`, and the `guesses`.

    Attributes:
        contradicted: The claimed sites, and the guesses' nodes, with a gradient in a wrong row.
    """

    def __init__(
        self,
        objective: Objective,
        unproved: Collection[SiteNode],
        claimed: Collection[SiteNode] = (),
        guesses: Sequence[Guess] = (),
        leaves: Sequence[Tensor] | None = None,
    ) -> None:
        self._objective, self._unproved, self._claimed = objective, set(unproved), set(claimed)
        self._masks = halves(objective.samples)
        self._passes: list[dict[Any, Answer]] = []
        # The samples that had a gradient, for each claimed site and the number of each guess.
        self._seen: defaultdict[Any, set[int]] = defaultdict(set)
        self._guessed = set(range(len(guesses)))
        self._foreign: Tensor | None = None
        self.contradicted: set[Any] = set()
        with contextlib.ExitStack() as hooks:
            for number, guess in enumerate(guesses):
                check = functools.partial(self._check_guess, number, guess)
                hooks.callback(guess.node.register_hook(check).remove)
            for only in self._masks:
                self._run(only, leaves)

    def has_seen(self, sites: Collection[SiteNode], samples: int) -> bool:
        """Whether that many samples had a gradient at each of `sites`, and two at each guess."""
        needed = dict.fromkeys(self._guessed, 2) | dict.fromkeys(sites, samples)
        most = self._objective.samples
        return all(len(self._seen[name]) >= min(count, most) for name, count in needed.items())

    def _run(self, only: Tensor, leaves: Sequence[Tensor] | None) -> None:
        self._passes.append({})
        self._only, self._compiled = only, CompiledSites()
        self._objective.backward(self, only=self._only, leaves=leaves)
        for leaf, grad in self._objective.input_grads:
            if id(leaf) in self._objective.inputs and has_gradient(grad[~self._only]):
                self._foreign = leaf

    def _check(self, claim: Any, name: Any, grads: Tensor, grid: Tensor) -> None:
        answered = (grads.nan_to_num(0, 0, 0) != 0).sum_to_size(grid.shape).cpu() > 0
        owners = set(grid.cpu()[answered].unique().tolist()) - {ownership.SHARED}
        if not owners <= set(self._only.nonzero()[:, 0].tolist()):
            self.contradicted.add(claim)
        self._seen[name] |= owners

    def _check_guess(self, number: int, guess: Guess, input_grads: Any, _: Any) -> None:
        grads = input_grads[guess.position]
        if grads is None:
            self._guessed.discard(number)
        else:
            self._check(guess.node, number, grads.to_dense(), guess.owners.grid(guess.shape))

    def visit(self, site: SiteNode, grads: Tensor | None) -> Visit:
        if site in self._objective.common_terms:
            return Visit(None)
        if grads is not None and grads.numel():
            if site in self._unproved:
                self._passes[-1][site] = Answer.of(grads, site.row_axes)
            elif site in self._claimed and site.layout is not None:
                self._passes[-1][site] = Answer.of(grads, 0)
                self._check(site, site, grads, layouts.grid_of(site.layout, site.shape))
        return Visit(grads)

    def deliver_compiled(self, parameter: Tensor, sample_grad: SampleGrad, grads: Tensor) -> None:
        site = self._compiled.next(self._objective.slot(parameter), sample_grad, grads)
        if grads.numel():
            self._passes[-1][site] = Answer.of(grads, 1)

    def layouts(self) -> dict[Any, Layout | None]:
        """The layout of each site that was read, or None if samples share its rows.

        Raises if that is so at a site on data, or if the passes disagree.
        """
        found, suspects = {}, self._objective.non_finite_losses()
        for site in reversed(dict.fromkeys(site for answers in self._passes for site in answers)):
            some = next(answers[site] for answers in self._passes if site in answers)
            answers = [answers.get(site) or some.blank() for answers in self._passes]
            if site in self._claimed:
                layout = site.layout
            else:
                layout = found[site] = self._read(site, Reading.of(answers, self._masks, suspects))
            checked = site.on_data and layout is not None and layout is not SILENT
            if checked and not repeats(answers, self._masks, site.shape, layout):
                raise refusals.not_repeatable(self._objective.slot(site.leaves[0]))
        if self._foreign is not None:
            raise refusals.outside_the_model(self._foreign)
        return found

    def _read(self, site: Any, reading: Reading) -> Layout | None:
        layout = reading.layout
        if isinstance(site, CompiledSite) and isinstance(layout, Ragged):
            layout = next(iter(reading.regular), None)
        if layout is not None or not site.on_data:
            return layout
        error = self._objective.mixed(site.leaves[0], refusals.MIXED_LATER)
        if isinstance(site, CompiledSite):
            raise FastDPError(f"{error} Under torch.compile, a layer's rows must be batch-first.")
        raise error


def gradient_at(objective: Objective, site: SiteNode) -> Tensor | None:
    """The output gradients of a site, from a pass that goes no further."""
    edge: Any = torch.autograd.graph.GradientEdge(site, 0)  # type: ignore[arg-type]
    objective.backward(PlainPass(), leaves=[edge])
    return next((grad for _, grad in objective.input_grads), None)
