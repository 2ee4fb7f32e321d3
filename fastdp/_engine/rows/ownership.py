"""Says for each element of a tensor whose loss its gradient can come from.

A *grid* lists such owners in a tensor that broadcasts to the one that it describes.
"""

import enum
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from fastdp._engine.transfers import queued_to

Shape = Sequence[int]
# In a table or a grid: no loss reaches the element, or those of several samples may.
NOBODY, SHARED = -1, 1 << 40


class Owners:
    """Element k, in row-major order, belongs to `table[k // inner % count]`.

    Without a table the owners are *regular*: `count` is B, and the index is the sample itself.
    Neither form mentions axes, so a view changes nothing.
    """

    __slots__ = ("count", "inner", "table")

    def __init__(self, inner: int, count: int, table: Tensor | None = None) -> None:
        self.inner, self.count, self.table = inner, count, table

    def axes(self, shape: Shape) -> tuple[int, int, int]:
        """The range of axes along which owners vary, and how many of its indices are in a run."""
        if self.count == 1:
            return 0, 0, 1
        stop, after = len(shape), 1
        while self.inner % (after * shape[stop - 1]) == 0:
            stop -= 1
            after *= shape[stop]
        first, size, period = stop, after, self.inner * self.count
        while size % period:
            first -= 1
            size *= shape[first]
        return first, stop, self.inner // after

    def grid(self, shape: Shape) -> Tensor:
        first, stop, run = self.axes(shape)
        table = torch.arange(self.count, device="cpu") if self.table is None else self.table
        repeats = math.prod(shape[first:stop]) // (self.count * run)
        sizes = [size if first <= axis < stop else 1 for axis, size in enumerate(shape)]
        return table[None, :, None].expand(repeats, -1, run).reshape(sizes)


class Unowned(enum.Enum):
    """The states of a tensor that has no `Owners`."""

    # It is broadcast over the samples by a site, so it is a weight.
    COMMON = enum.auto()
    # No rule says, or samples seem to share its elements. Only the probe can tell.
    UNPROVED = enum.auto()


State = Owners | Unowned
COMMON, UNPROVED = Unowned.COMMON, Unowned.UNPROVED
NO_GRADIENT = Owners(1, 1, torch.full((1,), NOBODY, device="cpu"))


def _regular_run(table: Tensor, samples: int) -> int:
    """If the table is `[outer, B, run]` with the samples in order, that run. Otherwise zero."""
    if len(table) % samples or table[0] != 0 or table[-1] != samples - 1:
        return 0
    run = int((table != 0).byte().argmax())
    if len(table) % (run * samples):
        return 0
    in_order = table.view(-1, samples, run) == torch.arange(samples, device="cpu")[:, None]
    return run if in_order.all() else 0


def of_grid(grid: Tensor, shape: Shape, samples: int) -> Owners:
    """The owners that a grid lists. On the host, where looking is free, they may be regular."""
    varying = [axis for axis, size in enumerate(grid.shape) if size > 1]
    if not varying:
        return Owners(1, 1, grid.reshape(1))
    first, stop = varying[0], varying[-1] + 1
    table = grid.reshape(grid.shape[first:stop]).expand(*shape[first:stop]).reshape(-1)
    inner = math.prod(shape[stop:])
    if table.is_cpu and (run := _regular_run(table, samples)):
        return Owners(inner * run, samples)
    return Owners(inner, len(table), table)


def together(*tensors: Tensor) -> list[Tensor]:
    """Moves grids and indices to one device, without waiting for it."""
    device = next((tensor.device for tensor in tensors if not tensor.is_cpu), None)
    return [tensor if device is None else queued_to(tensor, device) for tensor in tensors]


def either(left: Tensor, right: Tensor) -> Tensor:
    """The grid of a sum of two gradients."""
    left, right = together(left, right)
    low, high = torch.minimum(left, right), torch.maximum(left, right)
    return high.masked_fill((low != high) & (low != NOBODY), SHARED)


def summed(grid: Tensor, axes: Sequence[int]) -> Tensor:
    """The grid of a gradient that is summed, or in any way mixed, along `axes`. They stay as 1."""
    axes = [axis for axis in axes if grid.shape[axis] > 1]
    if not axes:
        return grid
    high = grid.amax(axes, keepdim=True)
    low = grid.masked_fill(grid == NOBODY, SHARED).amin(axes, keepdim=True)
    return high.masked_fill(low < high, SHARED)


def scattered(grid: Tensor, axis: int, index: Tensor, size: int) -> Tensor:
    """The grid of `zeros.scatter_add(axis, index, gradient)`, with `size` indices on that axis."""
    grid, index = torch.broadcast_tensors(*together(grid, index))
    empty = grid.new_full((*grid.shape[:axis], size, *grid.shape[axis + 1 :]), NOBODY)
    high = empty.scatter_reduce(axis, index, grid, "amax")
    clashes = (high.gather(axis, index) != grid) & (grid != NOBODY)
    return high.scatter_reduce_(axis, index, grid.masked_fill(clashes, SHARED), "amax")


def is_same(left: State, right: State) -> bool:
    """Whether two states are known to be equal without a look at any table."""
    if isinstance(left, Owners) and isinstance(right, Owners):
        return left.inner == right.inner and left.table is right.table
    return left is right


def joined(left: State, right: State, shape: Shape, samples: int) -> State:
    """The state of a tensor that gets two gradients."""
    if right is NO_GRADIENT or is_same(left, right):
        return left
    if left is NO_GRADIENT:
        return right
    if isinstance(left, Unowned) or isinstance(right, Unowned) or left.table is right.table is None:
        return UNPROVED
    grid = either(left.grid(shape), right.grid(shape))
    return like_one_of(of_grid(grid, shape, samples), left, right)


def like_one_of(owners: Owners, *others: Owners) -> Owners:
    """One of `others` if the host can see that it is equal, so that their sites share a layout."""
    if owners.table is not None and owners.table.is_cpu:
        for other in others:
            alike = other.table is not None and other.table.is_cpu and other.inner == owners.inner
            if alike and torch.equal(other.table, owners.table):  # type: ignore[arg-type]
                return other
    return owners


def mapped(
    owners: Owners, output: Shape, shape: Shape, axes: Sequence[int | None], samples: int
) -> State:
    """The state of an input of `shape`, from that of an output.

    `axes` gives for each axis of the output the axis of the input that it follows index by index,
    or None. An axis that it leaves out, or whose size changes, counts as mixed.
    """
    first, stop, run = owners.axes(output)
    if first == stop:
        return owners
    kept = {
        axis: to
        for axis, to in enumerate(axes[first:stop], first)
        if to is not None and to >= 0 and shape[to] == output[axis]
    }
    start = kept.get(first, -1)
    if start >= 0 and all(kept.get(first + i) == start + i for i in range(1, stop - first)):
        return Owners(run * math.prod(shape[start + stop - first :]), owners.count, owners.table)
    if owners.table is None and not kept:
        return UNPROVED
    grid = summed(owners.grid(output), [axis for axis in range(first, stop) if axis not in kept])
    order = sorted(range(len(output)), key=lambda axis: kept.get(axis, -1))
    sizes = [size if axis in kept.values() else 1 for axis, size in enumerate(shape)]
    return of_grid(grid.permute(order).reshape(sizes), shape, samples)


def broadcast_from(owners: Owners, output: Shape, shape: Shape, samples: int) -> State:
    """The state of an input of `shape` that was broadcast to the output."""
    if output == shape:
        return owners
    return mapped(owners, output, shape, range(len(shape) - len(output), len(shape)), samples)


def is_switched_on(grid: Tensor, only: Tensor) -> Tensor:
    """Bool, like the grid: where a gradient may arrive from the samples that are True in `only`."""
    grid, only = together(grid, torch.cat([only, only.new_tensor([True, False])]))
    return only[grid.clamp(max=len(only) - 2)]
