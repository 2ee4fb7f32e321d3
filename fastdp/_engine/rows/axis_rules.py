"""The rules for nodes that follow some axes index by index, and may mix along all others.

Each gives, for the input at `position`, the axis that each axis of the output follows, or None.
Axes that it leaves out at the end are mixed. `ownership.mapped` applies the result.
"""

from collections.abc import Callable, Sequence
from typing import Any

from fastdp._engine.rows.ownership import Shape
from fastdp._torch_compat.node_families import Family
from fastdp._torch_compat.saved_values import reduced_axes, setting

Axes = Sequence[int | None]
# Takes the node, the input's position, the shape of the output and that of the input.
AxisRule = Callable[[Any, int, Shape, Shape], Axes]


def all_but(mixed: Sequence[int], rank: int) -> Axes:
    """Every axis follows itself, except those in `mixed`, which may be negative."""
    return [None if axis in mixed or axis - rank in mixed else axis for axis in range(rank)]


def _broadcast(node: Any, position: int, output: Shape, shape: Shape) -> Axes:
    return range(len(shape) - len(output), len(shape))


def _matrix_transpose(node: Any, position: int, output: Shape, shape: Shape) -> Axes:
    return range(len(shape))[::-1]


def _transpose(node: Any, position: int, output: Shape, shape: Shape) -> Axes:
    axes, one, other = list(range(len(shape))), setting(node, "dim0"), setting(node, "dim1")
    axes[one], axes[other] = axes[other], axes[one]
    return axes


def _permute(node: Any, position: int, output: Shape, shape: Shape) -> Axes:
    return [axis % len(shape) for axis in setting(node, "dims")]


def _reduction(node: Any, position: int, output: Shape, shape: Shape) -> Axes:
    axes = all_but(reduced_axes(node) or range(len(shape)), len(shape))
    return axes if len(output) == len(shape) else [axis for axis in axes if axis is not None]


def _along_axis(node: Any, position: int, output: Shape, shape: Shape) -> Axes:
    return all_but([setting(node, "dim")], len(shape))


def _matrix_product(node: Any, position: int, output: Shape, shape: Shape) -> Axes:
    from_end = len(node.next_functions) - position
    if from_end > 2:
        return _broadcast(node, position, output, shape)
    return all_but([-1 if from_end == 2 else -2], len(output))


def _batched(node: Any, position: int, output: Shape, shape: Shape) -> Axes:
    return () if position else (0,)


def _grouped_product(node: Any, position: int, output: Shape, shape: Shape) -> Axes:
    # In its other forms, the first axis of one of the two counts the groups.
    return (0,) if position == 0 and len(output) == len(shape) else ()


def _leading(last: int) -> AxisRule:
    return lambda node, position, output, shape: range(len(shape) - last)


def _row_norm(node: Any, position: int, output: Shape, shape: Shape) -> Axes:
    return () if position else range(len(shape) - len(setting(node, "normalized_shape")))


def _batch_norm(node: Any, position: int, output: Shape, shape: Shape) -> Axes:
    if position:
        return ()
    # An instance norm is one in training, with the samples folded into the channels.
    return (None, 1) if setting(node, "training") else range(len(shape))


def _attention(node: Any, position: int, output: Shape, shape: Shape) -> Axes:
    if not len(output) == len(shape) == 4:
        return ()
    # A key or a value serves all rows of the queries.
    return (0, 1) if position in (1, 2) else (0, 1, 2)


AXIS_RULES: dict[Family, AxisRule] = {
    Family.BROADCAST: _broadcast,
    Family.MATRIX_TRANSPOSE: _matrix_transpose,
    Family.TRANSPOSE: _transpose,
    Family.PERMUTE: _permute,
    Family.REDUCTION: _reduction,
    Family.ALONG_AXIS: _along_axis,
    Family.MATRIX_PRODUCT: _matrix_product,
    Family.BATCHED: _batched,
    Family.GROUPED_PRODUCT: _grouped_product,
    Family.NLL_LOSS: lambda node, position, output, shape: (0, 2, 3),
    Family.LAST_AXIS: _leading(1),
    Family.LAST_TWO_AXES: _leading(2),
    Family.LAST_THREE_AXES: _leading(3),
    Family.ROW_NORM: _row_norm,
    Family.BATCH_NORM: _batch_norm,
    Family.ATTENTION: _attention,
}
