"""Passes that do not lose a gradient which is not finite.

The probe cannot tell whose such a row is, so it counts as having no gradient. For clipping that is
right, as its sample adds nothing. But a site whose other rows are all zero then leaves no record.
"""

import torch
from torch import Tensor

from fastdp.clipping.layouts import SILENT, Layout, Ragged, Regular
from fastdp.clipping.passes import NormPass, Pass, RecordPass
from fastdp.clipping.site import SiteNode, Visit


class ShowingPass(Pass):
    """Gives such rows to their samples where the site has one row for each."""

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
        samples = self.objective.samples
        return Regular(0, samples) if site.layout is SILENT and site.shape[0] == samples else None


class ShowingNormPass(ShowingPass, NormPass):
    pass


class CompleteRecordPass(ShowingPass, RecordPass):
    """For a sum that is not clipped: every row is in it, if need be under a guessed sample."""

    def completed(self, site: SiteNode) -> Layout | None:
        samples, layout = self.objective.samples, site.layout
        if isinstance(layout, Ragged):
            owners = layout.owners()
            # A sample that is not finite has shown no row of its own.
            suspect = torch.bincount(owners + 1, minlength=samples + 1)[1:].argmin()
            return Ragged(layout.axis, samples, torch.where(owners < 0, suspect, owners))
        rows = site.shape[0]
        spread = Ragged(0, samples, torch.arange(rows, device="cpu") * samples // rows)
        return super().completed(site) or spread
