"""Row layouts: which sample owns each row of a site's output."""

import itertools
from typing import NamedTuple

import torch
from torch import Tensor

from fastdp._engine.rows.ownership import NOBODY, Shape
from fastdp._engine.transfers import queued_to


class Regular(NamedTuple):
    """A layout whose axis is `[outer, B, inner]`, flattened. Batch-first is `Regular(0, B)`."""

    axis: int
    samples: int
    outer: int = 1
    inner: int = 1

    @property
    def axes(self) -> int:
        return 1

    @property
    def one_row_each(self) -> bool:
        return self.outer * self.inner == 1

    def owners(self) -> Tensor:
        owners = torch.arange(self.samples, device="cpu")
        return owners.repeat_interleave(self.inner).repeat(self.outer)

    def segments(self) -> "Segments":
        return Segments(self.owners(), [self.outer * self.inner] * self.samples)

    def by_sample(self, rows: Tensor) -> Tensor:
        """`[n, ...]` as `[B, rows of one sample, ...]`."""
        split = rows.unflatten(0, (self.outer, self.samples, self.inner))
        return split.transpose(0, 1).flatten(1, 2)


class Segments:
    """The `owners [n]` of some rows, with each sample's count of them. Sites share one.

    A row that belongs to `NOBODY` has no gradient, and is left out of everything.
    """

    def __init__(self, owners: Tensor, counts: list[int]) -> None:
        self.owners, self.counts = owners, counts
        self._moved: dict[torch.device, Tensor] = {}
        self._sorted: dict[torch.device, tuple[Tensor, Tensor]] = {}

    @classmethod
    def counted(cls, owners: Tensor, samples: int) -> "Segments":
        """Counts the rows itself, which waits for a device."""
        return cls(owners, torch.bincount(owners + 1, minlength=samples + 1)[1:].tolist())

    def on(self, device: torch.device) -> Tensor:
        """The owners on `device`."""
        if device not in self._moved:
            self._moved[device] = queued_to(self.owners, device)
        return self._moved[device]

    @property
    def bounds(self) -> list[int]:
        """Where each sample's rows start among the sorted ones, and where the last one's end."""
        return list(itertools.accumulate(self.counts, initial=len(self.owners) - sum(self.counts)))

    def sorted(self, device: torch.device) -> tuple[Tensor, Tensor]:
        """The rows in the order of their owners, `[n]`, and the `bounds`, `[B+1]`."""
        if device not in self._sorted:
            found = self.owners.argsort(stable=True), torch.tensor(self.bounds, device="cpu")
            self._sorted[device] = queued_to(found[0], device), queued_to(found[1], device)
        return self._sorted[device]

    def of_each_row(self, factors: Tensor) -> Tensor:
        """Each row's factor `[n]`, from each sample's."""
        return torch.nn.functional.pad(factors, (0, 1))[self.on(factors.device)]

    def chunk(self, samples: slice) -> "Segments":
        """The segments of only some samples, which are numbered from zero."""
        start, stop, _ = samples.indices(len(self.counts))
        others = (self.owners < start) | (self.owners >= stop)
        return Segments((self.owners - start).masked_fill_(others, NOBODY), self.counts[samples])


class Ragged(NamedTuple):
    """A layout that lists each row's owner. Its rows may span several axes, from `axis` on."""

    axis: int
    rows: Segments
    axes: int = 1

    @property
    def samples(self) -> int:
        return len(self.rows.counts)

    @property
    def one_row_each(self) -> bool:
        return False

    def owners(self) -> Tensor:
        return self.rows.owners

    def segments(self) -> Segments:
        return self.rows


Layout = Regular | Ragged
# For a site whose gradient is zero throughout, so that it leaves no sample grad.
SILENT = Regular(0, 0, 0, 0)


def rows_first(tensor: Tensor, layout: Layout) -> Tensor:
    """The tensor with the layout's rows as its first axis."""
    if layout.axes > 1:
        tensor = tensor.flatten(layout.axis, layout.axis + layout.axes - 1)
    return tensor.movedim(layout.axis, 0) if layout.axis else tensor


def rows_back(tensor: Tensor, layout: Layout, shape: Shape) -> Tensor:
    """Undoes `rows_first` for a tensor that had `shape`."""
    tensor = tensor.movedim(0, layout.axis) if layout.axis else tensor
    return tensor.reshape(shape) if layout.axes > 1 else tensor


def grid_of(layout: Layout, shape: Shape) -> Tensor:
    """Each element's owner, in a tensor that broadcasts to `shape`."""
    if layout is SILENT:
        return torch.full([1] * len(shape), NOBODY, device="cpu")
    spanned = range(layout.axis, layout.axis + layout.axes)
    sizes = [size if axis in spanned else 1 for axis, size in enumerate(shape)]
    return layout.owners().view(sizes)


def own_parts(grads: Tensor, grid: Tensor, samples: range) -> Tensor:
    """`[len(samples), *grads.shape]`: for each sample, `grads` with zeros in all others' rows."""
    numbers = torch.arange(samples.start, samples.stop, device=grads.device)
    return torch.where(
        queued_to(grid, grads.device) == numbers.view(-1, *[1] * grads.dim()), grads, 0
    )


def regular_layouts(axis: int, rows: int, samples: int) -> list[Regular]:
    """Every regular layout that an axis of `rows` could have."""
    each, rest = divmod(rows, samples)
    outers = [] if rest else [outer for outer in range(1, each + 1) if each % outer == 0]
    return [Regular(axis, samples, outer, each // outer) for outer in outers]
