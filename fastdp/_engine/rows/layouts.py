"""Row layouts: which sample owns each index along one axis of a site's output."""

from typing import NamedTuple

import torch
from torch import Tensor

from fastdp._engine.transfers import queued_to


class Regular(NamedTuple):
    """A layout whose axis is `[outer, B, inner]`, flattened. Batch-first is `Regular(0, B)`."""

    axis: int
    samples: int
    outer: int = 1
    inner: int = 1

    @property
    def one_row_each(self) -> bool:
        return self.outer * self.inner == 1

    def owners(self) -> Tensor:
        owners = torch.arange(self.samples, device="cpu")
        return owners.repeat_interleave(self.inner).repeat(self.outer)

    def by_sample(self, rows: Tensor) -> Tensor:
        """`[n, ...]` as `[B, rows of one sample, ...]`."""
        split = rows.unflatten(0, (self.outer, self.samples, self.inner))
        return split.transpose(0, 1).flatten(1, 2)


class Ragged:
    """A layout that lists each row's owner, as for packed rows. Owner -1 means no gradient."""

    one_row_each = False

    def __init__(self, axis: int, samples: int, owners: Tensor) -> None:
        self.axis, self.samples, self._owners = axis, samples, owners

    def owners(self) -> Tensor:
        return self._owners

    def by_sample(self, rows: Tensor) -> Tensor:
        """`[n, ...]` as `[B, most rows of one sample, ...]`, padded with zeros."""
        owned = masks(self)
        longest = max(int(owned.sum(1).max()), 1)
        valid, index = owned.sort(dim=1, descending=True, stable=True)
        valid, index = (queued_to(one[:, :longest], rows.device) for one in (valid, index))
        return torch.where(valid.view(*valid.shape, *[1] * (rows.dim() - 1)), rows[index], 0)


Layout = Regular | Ragged
# For a site whose gradient is zero throughout, so that it leaves no sample grad.
SILENT = Regular(0, 0, 0, 0)


def masks(layout: Layout) -> Tensor:
    """Bool `[B, n]`: the rows of each sample."""
    return layout.owners() == torch.arange(layout.samples, device="cpu")[:, None]


def rows_of(grads: Tensor, axis: int, owned: Tensor) -> Tensor:
    """`[len(owned), *grads.shape]`: for each mask, `grads` with all other rows set to zero."""
    shape = [len(owned)] + [1] * grads.dim()
    shape[axis + 1] = owned.shape[1]
    return torch.where(queued_to(owned, grads.device).view(shape), grads, 0)


class Pattern(NamedTuple):
    """A regular layout for any batch: one of `outer` and `inner` is fixed, the other is 0."""

    axis: int
    outer: int
    inner: int

    def fit(self, shape: tuple[int, ...], samples: int) -> Regular | None:
        free, rest = divmod(shape[self.axis], samples * (self.outer or self.inner))
        return None if rest else Regular(self.axis, samples, self.outer or free, self.inner or free)


def patterns_of(layout: Regular) -> set[Pattern]:
    """The two ways in which a layout could extend to other batches."""
    return {Pattern(layout.axis, layout.outer, 0), Pattern(layout.axis, 0, layout.inner)}


def regular_layouts(axis: int, rows: int, samples: int) -> list[Regular]:
    """Every regular layout that an axis of `rows` could have."""
    each, rest = divmod(rows, samples)
    outers = [] if rest else [outer for outer in range(1, each + 1) if each % outer == 0]
    return [Regular(axis, samples, outer, each // outer) for outer in outers]


def only_fit(patterns: set[Pattern], shape: tuple[int, ...], samples: int) -> Regular | None:
    """The layout, if all the patterns agree on it."""
    fits = {pattern.fit(shape, samples) for pattern in patterns}
    return fits.pop() if len(fits) == 1 else None
