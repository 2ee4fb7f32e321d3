"""What fastdp reads from autograd's nodes: their names, their metadata and what they saved.

An operation is a node's name without its suffix. `node_examples` makes a node for each one here.
"""

import functools
from collections.abc import Callable, Sequence
from operator import attrgetter, methodcaller
from typing import Any

import torch
from torch import Tensor

from fastdp._torch_compat.lookup import private

# The node of a leaf tensor, which holds it as `variable`.
LEAF = private("torch._C._functions.AccumulateGrad")

TRANSPOSE, INDEX, MASKED_SELECT = "T", "Index", "MaskedSelect"
MEAN, SUM, MULTIPLY, DIVIDE, SUBTRACT = "Mean", "Sum", "Mul", "Div", "Sub"
NLL_LOSSES = {"NllLoss", "NllLoss2D"}
# With two operands these are element-wise, and with one they are reductions.
EXTREMA = {"Max", "Min"}

COPIES = {"ToCopy", "Clone", "Alias"}
VIEWS = {"View", "UnsafeView", "ReshapeAlias"}
# Element-wise, though no ATen operator of their name is tagged so.
UNTAGGED_ELEMENTWISE = COPIES | {"NativeDropout"}
# Linear in each operand, with no weights that could depend on the data.
LINEAR = COPIES | {"Add", "Sub", "Rsub", "Neg", "View", "Squeeze", "Unsqueeze"}
# Beside the element-wise ones, their backward is trusted under vmap.
SAFE_UNDER_VMAP = VIEWS | {TRANSPOSE, "Transpose", "Permute", "Squeeze", "Unsqueeze", "Slice"}
SAFE_UNDER_VMAP |= {"Select", "Split", "SplitWithSizes", "Cat", "Stack", SUM, MEAN, "Mm"}

# These move rows by indices or masks, which the data may decide.
SELECTIONS = {INDEX, "IndexSelect", MASKED_SELECT}

# The `shape`, `dtype` and `device` of each output of a node's forward.
outputs_of: Callable[[Any], Sequence[Any]] = attrgetter("_input_metadata")
# It grows with each node that a thread makes.
creation_order: Callable[[Any], int] = methodcaller("_sequence_nr")


def operation(node: Any) -> str:
    """Such as "Mul" for `MulBackward0`. A custom function may have any name."""
    return node.name().rpartition("::")[2].partition("Backward")[0]


def is_custom_function(node: Any) -> bool:
    return isinstance(node, torch.autograd.function.FunctionCtx)


def node_type(function: type[torch.autograd.Function]) -> Any:
    """The class of the nodes that a custom function makes."""
    return function._backward_cls


@functools.cache
def is_compiled_type(kind: type) -> bool:
    """Whether its nodes each stand for a whole compiled graph, whose insides cannot be read."""
    home = getattr(getattr(kind, "_forward_cls", None), "__module__", "")
    named = kind.__name__ == "CompiledFunctionBackward"
    return named or home.startswith("torch._functorch._aot_autograd")


def is_compiled(node: Any) -> bool:
    kind: type = type(node)
    return is_compiled_type(kind)


def is_reentrant_checkpoint_type(kind: object) -> bool:
    """By name, which the copies of torch's function in other libraries share."""
    return getattr(kind, "__name__", "") == "CheckpointFunctionBackward"


@functools.cache
def _axis_attributes(kind: type) -> list[str]:
    return [name for name in dir(kind) if name.startswith("_saved_dim")]


def saved_axes(node: Any) -> list[Any]:
    """The axes that a node works on, in whatever form it holds them."""
    kind: type = type(node)
    return [getattr(node, name) for name in _axis_attributes(kind)]


def saved_indices(node: Any) -> Sequence[Tensor | None]:
    """For `x[...]`, the index of each axis. Other nodes give one None."""
    return node._saved_indices if operation(node) == INDEX else (None,)


def saved_operand(node: Any, position: int) -> Any:
    """The first or second operand of a product or a quotient, if the other needs a gradient."""
    return node._saved_other if position else node._saved_self


def reduction_of(node: Any) -> str | None:
    """Whether a node takes the "mean" or the "sum" of its terms, as loss functions do too."""
    own = {MEAN: "mean", SUM: "sum"}.get(operation(node))
    return own or {1: "mean", 2: "sum"}.get(getattr(node, "_saved_reduction", 0))


def nll_arguments(node: Any) -> tuple[Tensor, Tensor | None, int]:
    """The target, the class weights and the `ignore_index` of one of `NLL_LOSSES`."""
    return node._saved_target, node._saved_weight, node._saved_ignore_index
