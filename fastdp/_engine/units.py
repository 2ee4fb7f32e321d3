"""Joins the losses of a unit's records, such as a user's, to be clipped as one sample."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastdp._engine.rows.ownership import together


class PartOfUnit(NamedTuple):
    """Says that a backward call has only some of one unit's records."""

    # The unit's unclipped gradient so far, by parameter. Each call adds to it.
    held: dict[Any, Tensor]
    is_last: bool


class UnitRows(NamedTuple):
    """The units of one backward call's losses."""

    unit_of: Tensor  # The sample that each loss belongs to.
    sizes: Tensor  # For each loss, the number of its unit's records in the draw.
    samples: int
    part: PartOfUnit | None = None

    def without(self, mask: Tensor) -> tuple["UnitRows", Tensor]:
        """Makes one more sample of the losses that are False in `mask`, and masks that sample."""
        unit_of, mask = together(self.unit_of, mask)
        moved = self._replace(
            unit_of=torch.where(mask, unit_of, self.samples), samples=self.samples + 1
        )
        return moved, torch.arange(moved.samples, device=mask.device) < self.samples

    def of_rows(self, owners: Tensor) -> Tensor:
        """The sample of each packed row, given the loss that it belongs to."""
        unit_of, owners = together(self.unit_of, owners)
        return unit_of[owners.long()]
