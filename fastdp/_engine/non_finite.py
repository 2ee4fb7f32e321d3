"""The passes of the diagnostics, which must not lose a gradient that is not finite.

The probe cannot tell whose such a row is, so it counts as having no gradient. For clipping that is
right, as its sample adds nothing. But a report should show the sample, and a site whose other rows
are all zero would leave no sample grad.
"""

from collections.abc import Collection

import torch
from torch import Tensor

from fastdp._engine.parameters import Slot
from fastdp._engine.passes import NormPass, Pass, SinglePass
from fastdp._engine.phases import Phases
from fastdp._engine.rows.assignment import AssignedRows
from fastdp._engine.rows.layouts import SILENT, Layout, Ragged, Regular, Segments
from fastdp._engine.rows.ownership import NOBODY
from fastdp._engine.sample_grads.base import SampleGrad
from fastdp._engine.sites.contract import SiteNode, Visit
from fastdp.kernels.numerics import wide


class ShowingPass(Pass):
    """Gives non-finite rows to their samples, where the site has one row for each sample."""

    def visit(self, site: SiteNode, grads: Tensor | None) -> Visit:
        visit = super().visit(site, grads)
        partial = site.layout is SILENT or isinstance(site.layout, Ragged)
        if (
            partial
            and site.on_data
            and visit.grads is not None
            and not visit.grads.isfinite().all()
        ):
            return visit._replace(layout=self.completed(site) or visit.layout)
        return visit

    def completed(self, site: SiteNode) -> Layout | None:
        """A layout that includes the non-finite rows, if one can be told."""
        samples = self.objective.samples
        return Regular(0, samples) if site.layout is SILENT and site.shape[0] == samples else None


class ShowingNormPass(ShowingPass, NormPass):
    """Takes norms in which a non-finite sample shows."""


class GradientPass(ShowingPass):
    """Returns the per-sample gradients of the `chosen` parameters in full, and keeps the graph."""

    last = False

    def __init__(
        self, rows: AssignedRows, phases: Phases, chosen: Collection[Slot], loss_scale: float
    ) -> None:
        super().__init__(rows, phases)
        self._chosen, self._scale = chosen, loss_scale
        self._grads: dict[Slot, Tensor] = {}

    def use(self, slot: Slot, sample_grad: SampleGrad) -> None:
        if slot in self._chosen:
            # The division also makes a copy of what may be autograd's own buffer.
            grads = sample_grad.kept().tensors[0].to(wide(slot.parameter.dtype)) / self._scale
            self._grads[slot] = self._grads[slot] + grads if slot in self._grads else grads

    def run(self) -> dict[Slot, Tensor]:
        self._backward()
        return self._grads


class CompleteSinglePass(ShowingPass, SinglePass):
    """For a sum that is not clipped: every row is in it, if need be under a guessed sample."""

    def completed(self, site: SiteNode) -> Layout | None:
        samples, layout = self.objective.samples, site.layout
        if isinstance(layout, Ragged):
            owners, counts = layout.owners(), layout.rows.counts
            # A sample that is not finite has shown no row of its own.
            owners = owners.masked_fill(owners == NOBODY, counts.index(min(counts)))
            return layout._replace(rows=Segments.counted(owners, samples))
        rows = site.shape[0]
        spread = torch.arange(rows, device="cpu") * samples // rows
        return super().completed(site) or Ragged(0, Segments.counted(spread, samples))
