"""Sets the layouts that a proof gives, and lists what it leaves to the probe."""

from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor

from fastdp._engine import input_marks, refusals
from fastdp._engine.objective import Objective
from fastdp._engine.rows import ownership
from fastdp._engine.rows.declaration import Declaration
from fastdp._engine.rows.layouts import SILENT, Regular
from fastdp._engine.rows.ownership import COMMON, NO_GRADIENT, NOBODY, SHARED, State
from fastdp._engine.rows.probe import gradient_at, has_gradient
from fastdp._engine.rows.proof import Proof, by_record
from fastdp._engine.rows.tally import Tally
from fastdp._engine.sites.contract import SiteNode


def set_layout(site: SiteNode, state: Any, tally: Tally, objective: Objective) -> bool:
    """Sets a site's layout from its state, if it has one. Returns False if only the probe can."""
    site.layout = None
    if tally.is_proved(state):
        site.layout = tally.layout(state, site.shape)
    elif site in objective.common_terms:
        site.layout = Regular(0, objective.samples)
    elif state is None and (site.on_data or 0 in site.shape):
        site.layout = SILENT
    else:
        # A site in a chain needs none.
        return state is None or (state is COMMON and not site.on_data)
    return True


class ProvedRows:
    """Runs a proof as it is made. It guesses nothing of the `refuted` nodes.

    Attributes:
        unproved: The sites that still need a layout.
        doubtful_inputs: The inputs that require a gradient, and are not proved to be batch-first.
        declared: The sites whose layout rests on the declaration.
    """

    def __init__(
        self, objective: Objective, declaration: Declaration | None, refuted: Collection[Any]
    ) -> None:
        self._objective, self.declaration = objective, declaration
        self.proof = Proof(objective, declaration, refuted)
        inputs = [(leaf, self._if_batch_first(leaf)) for leaf in objective.inputs.values()]
        compared = {site: self._compared(site) for site in self.proof.declared}
        tally = Tally(
            [*self.proof.sites.values(), *(state for _, state in inputs)],
            objective.samples,
            [flags for flags, _ in compared.values()],
        )
        self.unproved = [
            site
            for site in objective.survey.sites
            if not set_layout(site, self.proof.sites.get(site), tally, objective)
        ]
        self.doubtful_inputs: list[Tensor] = []
        for leaf in (leaf for leaf, state in inputs if not tally.is_proved(state)):
            if input_marks.is_activation(leaf):
                del objective.inputs[id(leaf)]
            else:
                self.doubtful_inputs.append(leaf)
        answers = list(zip(compared, tally.answers, strict=True))
        self.declared = [site for site, (any_shared, _, _) in answers if any_shared]
        # The site nearest to the losses at which the rules have a say speaks for all.
        for site, (_, all_shared, differs) in answers:
            if differs:
                self._refuse_gradients(site, compared[site][1])
            if not all_shared:
                break

    def _if_batch_first(self, leaf: Tensor) -> State:
        """A state that is proved only if row i of an input has a gradient from loss i alone."""
        if not leaf.numel():
            return NO_GRADIENT
        state, samples = self.proof.leaves.get(id(leaf), NO_GRADIENT), self._objective.samples
        batch_first = by_record(self._objective, leaf.numel() // self._objective.records)
        return ownership.joined(batch_first, state, leaf.shape, samples)

    def _compared(self, site: SiteNode) -> tuple[Tensor, list[Tensor]]:
        """Compares the owners that the rules alone give a site with the declared ones.

        Returns whether any row is shared, whether all are, and whether any has another owner; and
        those rows, for each reading of the declaration.
        """
        assert self.declaration is not None
        grids = self.proof.declared[site], *self.declaration.readings_of(site)
        proved, *readings = ownership.together(*grids)
        shared = proved == SHARED
        conflicts = [~shared & (proved != NOBODY) & (proved != one) for one in readings]
        return torch.stack([shared.any(), shared.all(), conflicts[0].any()]).long(), conflicts

    def _refuse_gradients(self, site: SiteNode, conflicts: list[Tensor]) -> None:
        # A loss that is masked to zero, as at the end of a record, may be any sample's.
        grads = gradient_at(self._objective, site)
        if grads is not None and all(has_gradient(grads, rows) for rows in conflicts):
            raise refusals.contradicted(self._objective.slot(site.leaves[0]))
