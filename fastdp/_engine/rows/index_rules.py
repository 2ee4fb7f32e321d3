"""The rules for nodes that move elements by saved indices. They work on the indices' device."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fastdp._engine.rows import ownership
from fastdp._engine.rows.axis_rules import all_but
from fastdp._engine.rows.ownership import UNPROVED, Shape, State
from fastdp._engine.rows.slice_rules import LARGE_TABLE, Rule, States, Step, only_input, stretched
from fastdp._torch_compat import saved_values
from fastdp._torch_compat.node_families import Family


def _compact(index: Tensor, axis: int) -> Tensor:
    """An index without the copies that `expand` has made of it, other than along `axis`."""
    for other, stride in enumerate(index.stride()):
        index = index if stride or other == axis else index.narrow(other, 0, 1)
    return index.long()


def _along(index: Tensor, axis: int, rank: int) -> Tensor:
    return index.long().reshape([-1 if other == axis else 1 for other in range(rank)])


def _others_agree(one: Shape, other: Shape, axis: int) -> bool:
    return [*one[:axis], *one[axis + 1 :]] == [*other[:axis], *other[axis + 1 :]]


def _gather(step: Step, name: str, is_vector: bool = False) -> States:
    """For an output that is the input at some indices of one axis."""
    shape, output = only_input(step), step.outputs[0]
    axis = step.axis(shape)
    if not output or not shape:
        return [step.mapped(())]
    if not (step.varies(axis) or step.is_piece(axis, shape[axis])):
        return [step.mapped(all_but([axis], len(shape)))]
    index = saved_values.tensor(step.node, name)
    index = _along(index, axis, len(shape)) if is_vector else _compact(index, axis)
    if not step.varies(axis) and index.numel() // output[axis] * shape[axis] > LARGE_TABLE:
        return [step.mapped(all_but([axis], len(shape)))]
    if not _others_agree(shape, output, axis):
        return [UNPROVED]
    return [step.of_grid(ownership.scattered(step.grid(), axis, index, shape[axis]))]


def _scatter(step: Step, is_vector: bool) -> States:
    """For an output that is the first input, with the second put at some indices of one axis."""
    output, source = step.outputs[0], step.inputs[-1]
    if len(step.inputs) == 1 or source is None:
        return [step.owners[0], None][: len(step.inputs)]
    axis = step.axis(output)
    if not step.varies(axis):
        return [step.owners[0], step.mapped(all_but([axis], len(source)), 1)]
    index = saved_values.tensor(step.node, "index")
    if len(source) != len(output) or not (is_vector or list(index.shape) == source):
        return [step.owners[0], UNPROVED]
    if not _others_agree(source, output, axis):
        return [step.owners[0], UNPROVED]
    index = _along(index, axis, len(output)) if is_vector else _compact(index, axis)
    grid, index = ownership.together(step.grid(), index)
    return [step.owners[0], step.of_grid(grid.take_along_dim(index % output[axis], axis), 1)]


class _Indexing(NamedTuple):
    """The geometry of `x[indices]`, whose result has the indices' axes at `start`."""

    indexed: list[int]  # Axes of x.
    whole: list[int]  # Its other axes.
    start: int

    @classmethod
    def of(cls, indices: Sequence[Tensor | None], rank: int) -> "_Indexing":
        indexed, axis = list[int](), 0
        for index in indices:
            width = index.dim() if index is not None and _is_mask(index) else 1
            indexed += [] if index is None else range(axis, axis + width)
            axis += width
        adjacent = indexed[-1] - indexed[0] + 1 == len(indexed)
        whole = [axis for axis in range(rank) if axis not in indexed]
        return cls(indexed, whole, indexed[0] if adjacent else 0)


def _is_mask(index: Tensor) -> bool:
    return index.dtype in (torch.bool, torch.uint8)


def _coordinates(indices: Sequence[Tensor | None], count: int | None) -> list[Tensor]:
    """One integer index for each indexed axis. `count` is the number of True in a lone mask."""
    present, found = [index for index in indices if index is not None], list[Tensor]()
    for index in present:
        if not _is_mask(index):
            found.append(index.long())
        elif count is None or len(present) > 1:
            found += index.nonzero(as_tuple=True)
        else:
            # `nonzero` would wait for the device.
            places = index.flatten().byte().argsort(descending=True, stable=True)[:count]
            for axis, size in enumerate(index.shape):
                found.append(places // math.prod(index.shape[axis + 1 :]) % size)
    return list(torch.broadcast_tensors(*ownership.together(*found)))


def _flat(coordinates: Sequence[Tensor], sizes: Shape) -> Tensor:
    flat = coordinates[0] % sizes[0]
    for index, size in zip(coordinates[1:], sizes[1:], strict=True):
        flat = flat * size + index % size
    return flat.reshape(-1)


def _index(step: Step) -> States:
    shape, output = only_input(step), step.outputs[0]
    if any(packed := saved_values.packed_indices(step.node)):
        # The axes ahead of neighbouring indices are whole, whatever those hold.
        ahead = packed.index(True)
        stop = step.owners[0].axes(output)[1]
        return [step.mapped(range(ahead)) if all(packed[ahead:]) and stop <= ahead else UNPROVED]
    indices = saved_values.indices(step.node)
    indexed, whole, start = _Indexing.of(indices, len(shape))
    stop, sizes = start + len(output) - len(whole), [shape[axis] for axis in indexed]
    varies = any(map(step.varies, range(start, stop)))
    if not (varies or step.is_piece(start, math.prod(sizes))):
        return [step.mapped([*whole[:start], *[None] * (stop - start), *whole[start:]])]
    coordinates = _coordinates(indices, math.prod(output[start:stop]))
    if len(sizes) > 1 and indexed[-1] == len(shape) - 1 and math.prod(sizes) > LARGE_TABLE:
        # As for `logits[rows, labels]`: a row's other classes go to its owner too.
        coordinates[-1], sizes[-1] = coordinates[-1] * 0, 1
    grid = step.grid()
    before, after = grid.shape[:start], grid.shape[stop:]
    grid = grid.expand((*before, *output[start:stop], *after)).reshape(*before, -1, *after)
    index = _along(_flat(coordinates, sizes), start, grid.dim())
    grid = ownership.scattered(grid, start, index, math.prod(sizes)).unflatten(start, sizes)
    return [step.of_grid(grid.movedim([*range(start, start + len(sizes))], indexed))]


def _index_put(step: Step) -> States:
    output, values = step.outputs[0], step.inputs[1]
    if values is None:
        return [step.owners[0], None]
    indices = saved_values.indices(step.node)
    indexed, whole, start = _Indexing.of(indices, len(output))
    count = values[start] if len(values) == len(whole) + 1 and values[start] > 1 else None
    coordinates, sizes = _coordinates(indices, count), [output[axis] for axis in indexed]
    picked = [output[axis] for axis in whole]
    picked[start:start] = coordinates[0].shape
    if 0 in picked:
        return [step.owners[0], ownership.NO_GRADIENT]
    grid, index = ownership.together(step.grid(), _flat(coordinates, sizes))
    for axis in indexed:
        grid = stretched(grid, axis, output[axis])
    last = start + len(indexed) - 1
    grid = grid.movedim(indexed, [*range(start, last + 1)]).flatten(start, last)
    grid = grid.index_select(start, index)
    grid = grid.reshape((*grid.shape[:start], *coordinates[0].shape, *grid.shape[start + 1 :]))
    owners = ownership.of_grid(grid, picked, step.samples)
    source: State = ownership.broadcast_from(owners, picked, values, step.samples)
    return [step.owners[0], source]


INDEX_RULES: dict[Family, Rule] = {
    Family.INDEX: _index,
    Family.INDEX_PUT: _index_put,
    Family.INDEX_SELECT: lambda step: _gather(step, "index", is_vector=True),
    Family.INDEX_ADD: lambda step: _scatter(step, is_vector=True),
    Family.GATHER: lambda step: _gather(step, "index"),
    Family.SORT: lambda step: _gather(step, "indices"),
    Family.SCATTER: lambda step: _scatter(step, is_vector=False),
}
