"""The rules for nodes that cut, join or shift tensors by sizes. They move owners along."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fastdp._engine.rows import ownership
from fastdp._engine.rows.axis_rules import Axes, all_but
from fastdp._engine.rows.ownership import NO_GRADIENT, NOBODY, Owners, Shape, State
from fastdp._torch_compat.node_families import Family
from fastdp._torch_compat.saved_values import setting

# A table of more owners than this is made only where they differ from index to index.
LARGE_TABLE = 1 << 20


class Step(NamedTuple):
    """One node on the way back from the losses. Its rule returns a state for each input."""

    node: Any
    owners: Sequence[Owners]  # Of each output.
    outputs: Sequence[Shape]
    inputs: Sequence[Shape | None]  # None for an input that needs no gradient or is empty.
    samples: int

    def axis(self, shape: Shape) -> int:
        """The node's argument `dim`, as an axis of `shape`."""
        return setting(self.node, "dim") % max(len(shape), 1)

    def mapped(self, axes: Axes, position: int = 0, output: int = 0) -> State | None:
        shape = self.inputs[position]
        if shape is None:
            return None
        return ownership.mapped(
            self.owners[output], self.outputs[output], shape, axes, self.samples
        )

    def of_grid(self, grid: Tensor, position: int = 0) -> State | None:
        shape = self.inputs[position]
        return None if shape is None else ownership.of_grid(grid, shape, self.samples)

    def grid(self, output: int = 0) -> Tensor:
        return self.owners[output].grid(self.outputs[output])

    def varies(self, axis: int, output: int = 0) -> bool:
        """Whether the owners may differ along an axis of the output."""
        first, stop, _ = self.owners[output].axes(self.outputs[output])
        return first <= axis < stop

    def is_piece(self, axis: int, size: int, output: int = 0) -> bool:
        """Whether the rest of an input's axis of `size`, where this output is not, matters.

        It is always sound to give the rest to the same owners. That costs a probe if it is other
        samples', as is likely ahead of the axes of a table, and unlikely after them, in features.
        """
        owners = self.owners[output]
        if owners.table is None or owners is NO_GRADIENT or owners.count * size > LARGE_TABLE:
            return False
        return owners.count == 1 or axis < owners.axes(self.outputs[output])[1]


States = Sequence[State | None]
Rule = Callable[[Step], States]


def only_input(step: Step) -> Shape:
    shape = step.inputs[0]
    assert shape is not None
    return shape


def stretched(grid: Tensor, axis: int, size: int) -> Tensor:
    """The grid with all `size` indices of `axis` written out."""
    return grid.expand(*grid.shape[:axis], size, *grid.shape[axis + 1 :])


def _placed(grid: Tensor, axis: int, size: int, place: slice) -> Tensor:
    whole = grid.new_full((*grid.shape[:axis], size, *grid.shape[axis + 1 :]), NOBODY)
    whole[(*[slice(None)] * axis, place)] = grid
    return whole


def _skipping(axis: int, rank: int) -> Axes:
    """For an output that lacks one axis of the input."""
    return [other for other in range(rank) if other != axis]


def _slice(step: Step) -> States:
    shape = only_input(step)
    if shape == step.outputs[0]:
        return step.owners
    axis = step.axis(shape)
    if not (step.varies(axis) or step.is_piece(axis, shape[axis])):
        return [step.mapped(range(len(shape)))]
    place = slice(*(setting(step.node, name) for name in ("start", "end", "step")))
    return [step.of_grid(_placed(step.grid(), axis, shape[axis], place))]


def _select(step: Step) -> States:
    shape = only_input(step)
    axis = step.axis(shape)
    if not step.is_piece(axis, shape[axis]):
        return [step.mapped(_skipping(axis, len(shape)))]
    index = setting(step.node, "index") % shape[axis]
    grid = _placed(step.grid().unsqueeze(axis), axis, shape[axis], slice(index, index + 1))
    return [step.of_grid(grid)]


def _from_pieces(step: Step, keeps_axis: bool) -> States:
    shape = only_input(step)
    axis, numbers = step.axis(shape), [n for n, one in enumerate(step.outputs) if 0 not in one]
    if not any(
        (keeps_axis and step.varies(axis, n)) or step.is_piece(axis, shape[axis], n)
        for n in numbers
    ):
        axes = all_but([axis], len(shape)) if keeps_axis else _skipping(axis, len(shape))
        state: Any = NO_GRADIENT
        for number in numbers:
            found: Any = step.mapped(axes, output=number)
            state = ownership.joined(state, found, shape, step.samples)
        return [state]
    grids = [step.grid(n) if keeps_axis else step.grid(n).unsqueeze(axis) for n in numbers]
    sizes = [max(sizes) for sizes in zip(*(grid.shape for grid in grids), strict=True)]
    pieces = [
        grid.expand(*sizes[:axis], step.outputs[n][axis] if keeps_axis else 1, *sizes[axis + 1 :])
        for n, grid in zip(numbers, ownership.together(*grids), strict=True)
    ]
    return [step.of_grid(torch.cat(pieces, axis))]


def _concatenate(step: Step) -> States:
    output, positions = step.outputs[0], range(len(step.inputs))
    if not step.varies(step.axis(output)):
        return [step.mapped(range(len(output)), position) for position in positions]
    # Only the node knows the sizes of the inputs that need no gradient. It just takes slices.
    pieces = step.node(step.grid())
    pieces = [pieces] if isinstance(pieces, Tensor) else pieces
    return [step.of_grid(pieces[position], position) for position in positions]


def _stack(step: Step) -> States:
    output, positions = step.outputs[0], range(len(step.inputs))
    axis = step.axis(output)
    if not step.varies(axis):
        axes = [*range(axis), None, *range(axis, len(output) - 1)]
        return [step.mapped(axes, position) for position in positions]
    return [step.of_grid(grid, n) for n, grid in enumerate(step.grid().unbind(axis))]


def _varying(step: Step, axes: Sequence[int]) -> bool:
    return any(step.varies(axis % max(len(step.outputs[0]), 1)) for axis in axes)


def _flip(step: Step) -> States:
    axes = setting(step.node, "dims")
    return [step.of_grid(step.grid().flip(axes))] if _varying(step, axes) else step.owners


def _roll(step: Step) -> States:
    axes, shifts = setting(step.node, "dims"), setting(step.node, "shifts")
    if not axes:
        return [step.mapped(())]
    if not _varying(step, axes):
        return step.owners
    return [step.of_grid(step.grid().roll([-shift for shift in shifts], axes))]


def _pad(step: Step) -> States:
    shape, widths = only_input(step), setting(step.node, "pad")
    axes = [len(shape) - 1 - n // 2 for n in range(len(widths))]
    undone = [-width * step.varies(axis) for width, axis in zip(widths, axes, strict=True)]
    if not any(undone):
        return [step.mapped(range(len(shape)))]
    return [step.of_grid(F.pad(step.grid(), undone, value=NOBODY))]


def _repeat(step: Step) -> States:
    shape, output = only_input(step), step.outputs[0]
    padded = [1] * (len(output) - len(shape)) + list(shape)
    if not _varying(step, [axis for axis, size in enumerate(padded) if size != output[axis]]):
        return [ownership.broadcast_from(step.owners[0], output, shape, step.samples)]
    # It is a broadcast from `[1, n, 1, m, ...]` to `[copies, n, copies, m, ...]`, and a view.
    spread = [n for size in padded for n in (1, size)]
    copies = [n for size, full in zip(padded, output, strict=True) for n in (full // size, size)]
    return [ownership.broadcast_from(step.owners[0], copies, spread, step.samples)]


SLICE_RULES: dict[Family, Rule] = {
    Family.SLICE: _slice,
    Family.SELECT: _select,
    Family.SPLIT: lambda step: _from_pieces(step, keeps_axis=True),
    Family.UNBIND: lambda step: _from_pieces(step, keeps_axis=False),
    Family.CONCATENATE: _concatenate,
    Family.STACK: _stack,
    Family.FLIP: _flip,
    Family.ROLL: _roll,
    Family.PAD: _pad,
    Family.REPEAT: _repeat,
    Family.IDENTITY: lambda step: step.owners,
}
