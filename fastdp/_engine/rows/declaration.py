"""The `owners` that a user declares for packed rows, which a mask keeps apart and no rule can."""

from typing import Any

import torch
from torch import Tensor

from fastdp._engine.rows.ownership import Shape
from fastdp._engine.sites.contract import SiteNode


def check_owners(owners: Any, samples: int) -> None:
    """Raises unless it lists a sample for each of some rows. On a device, that waits for it."""
    if not isinstance(owners, Tensor):
        raise TypeError(f"owners must be a tensor of integers, not {type(owners).__name__}")
    if owners.is_floating_point() or owners.is_complex() or owners.dtype == torch.bool:
        raise TypeError(f"owners must be a tensor of integers, not of {owners.dtype}")
    if owners.dim() not in (1, 2):
        raise ValueError(
            "owners must have shape [rows] or [sequences, rows], like the packed input ids, not "
            f"{list(owners.shape)}"
        )
    # A batch without samples may still have a row of padding.
    if not (owners.numel() and samples):
        return
    low, high = torch.stack(owners.long().aminmax()).tolist()
    if low < 0 or high >= samples:
        raise ValueError(
            f"owners holds {low if low < 0 else high}, but there are {samples} losses, so each "
            f"entry must be from 0 to {samples - 1}. Give padding to any sample."
        )


class Declaration:
    """The checked argument `owners`, as `[R,T]`: R sequences of T rows each."""

    def __init__(self, owners: Any, samples: int, sites: list[SiteNode]) -> None:
        check_owners(owners, samples)
        # A copy, since the sample grads hold it.
        self._owners = torch.atleast_2d(owners.to(torch.int64, copy=True))
        self.sequences, self.length = self._owners.shape
        if sites and samples and not any(map(self._grids_for, sites)):
            raise ValueError(
                f"owners has shape {list(owners.shape)}, which fits the rows of no layer. They are "
                f"{list(sites[0].shape[: sites[0].row_axes])} at the last one. Give one owner for "
                "each packed row, in the shape of the input ids."
            )

    def _grids_for(self, site: SiteNode) -> list[Tensor]:
        """Each way in which a site's rows could have the declared shape."""
        rows: Shape = site.shape[: site.row_axes]
        (sequences, length), rank, found = self._owners.shape, len(site.shape), []
        if rows[0] == sequences * length:
            found.append(self._owners.reshape([rows[0]] + [1] * (rank - 1)))
        elif tuple(rows[:2]) == (length, sequences):
            found.append(self._owners.T.reshape([length, sequences] + [1] * (rank - 2)))
        # Attention may have put the heads between the two axes. The last axis is for features.
        for axis in range(1, min(len(rows), max(rank - 1, 2))):
            if (rows[0], rows[axis]) == (sequences, length) and length > 1:
                sizes = [sequences] + [length if n == axis else 1 for n in range(1, rank)]
                found.append(self._owners.reshape(sizes))
        return found

    def grid_for(self, site: SiteNode) -> Tensor | None:
        """The owners of a site's rows, if those have the declared shape in just one way."""
        grids = self._grids_for(site)
        return grids[0] if len(grids) == 1 else None

    def readings_of(self, site: SiteNode) -> list[Tensor]:
        """The site's `grid_for`, and for folded rows also the grid if they are time-major."""
        (grid,) = self._grids_for(site)
        is_folded = self.sequences > 1 and len(grid) == grid.numel()
        return [grid, self._owners.T.reshape(grid.shape)] if is_folded else [grid]
