"""Finds the per-sample terms inside a scalar loss, or refuses the loss.

A scalar can be clipped exactly if it is a constant-weighted sum of means (or sums) of batch-first
terms. Anything else, such as a root of the mean or a division by a count of valid tokens, makes
one sample's gradient depend on the others.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastdp._engine.graph import Edge, behind, is_site_node
from fastdp._engine.sites import broadcast
from fastdp._torch_compat import nodes, saved_values
from fastdp._torch_compat.node_families import Family, family_of
from fastdp.errors import FastDPError


def refusal(cause: str) -> FastDPError:
    """The error for a scalar loss that cannot be clipped."""
    return FastDPError(
        f"loss.backward() cannot clip this loss exactly: {cause}. Compute one loss per sample "
        "(reduction='none') and call clipper.backward(losses), which under a PrivacyEngine is "
        "optimizer.clipper.backward(losses)."
    )


class Split(NamedTuple):
    """How a loss's terms are split into the samples."""

    samples: int
    # How many elements of a term in a row are one sample's, or None if that cannot be told.
    run_length: Callable[[Edge, Sequence[int]], int | None]

    def runs_of(self, node: Any) -> list[int | None]:
        terms = [edge for edge in node.next_functions if edge[0] is not None]
        return list(map(self.run_length, terms, input_shapes(node)))


def input_shapes(node: Any) -> list[tuple[int, ...]]:
    edges = node.next_functions
    return [tuple(nodes.outputs_of(child)[i].shape) for child, i in edges if child is not None]


def _is_python_number(operand: Any) -> bool:
    """Tells a number from a tensor. Torch saves it as a tensor that yields in type promotion."""
    if not isinstance(operand, Tensor):
        return True
    narrow = torch.float16 if operand.is_floating_point() else torch.int8
    promoted = torch.result_type(operand, torch.empty((), dtype=narrow))
    return operand.dtype in (torch.float64, torch.int64) and promoted == narrow


def _valid_tokens(node: Any, split: Split) -> int | None:
    """How many targets of a cross-entropy count, if each sample has equally many."""
    target, _, ignore_index = nodes.nll_arguments(node)
    shape, run = input_shapes(node)[0], split.runs_of(node)[0] or 0
    # The targets lack the axis of the classes, which is the second.
    run = run // shape[1] if run >= math.prod(shape[1:]) else run
    counts = (target != ignore_index).reshape(-1, split.samples, run).sum((0, 2)).tolist()
    return sum(counts) if min(counts) == max(counts) else None


def _checked_mean_divisor(node: Any, split: Split) -> int | None:
    """A cross-entropy's divisor, which must not depend on the data. None for any other mean."""
    if nodes.operation(node) not in nodes.NLL_LOSSES:
        return None
    if nodes.nll_arguments(node)[1] is not None:
        raise refusal("it is divided by the batch's total class weight, which depends on the data")
    if (tokens := _valid_tokens(node, split)) is None:
        raise refusal(
            "it is averaged over the batch's valid tokens (ignore_index), a count that depends on "
            "the data"
        )
    return tokens


def _is_indexed_by_mask(node: Any) -> bool:
    return getattr(nodes.saved_indices(node)[0], "dtype", None) == torch.bool


def _check_no_selection(mean: Any) -> None:
    """Refuses a mean over terms that a mask has chosen since the last site."""

    def follow(node: Any) -> Sequence[Edge]:
        if nodes.operation(node) == nodes.MASKED_SELECT or _is_indexed_by_mask(node):
            raise refusal("it is a mean over terms chosen by a mask, such as the valid tokens")
        edges = node.next_functions
        return () if any(is_site_node(child) for child, _ in edges) else edges

    behind([mean], follow)


def _check_rows_not_picked(reduction: Any, rows: int) -> None:
    """Refuses rows that the data picked: they need not be equally many for each sample."""

    def follow(state: tuple[Any, bool]) -> Iterator[Edge]:
        node, behind_site = state
        selects = behind_site and nodes.operation(node) in nodes.SELECTIONS
        if selects and (input_shapes(node)[0][0] != rows or _is_indexed_by_mask(node)):
            raise refusal("its terms come from rows that were picked by a mask or an index")
        for child, i in node.next_functions:
            shape = [] if child is None else nodes.outputs_of(child)[i].shape
            if 0 < len(shape) <= 2 and shape[0] == rows:
                yield (child, behind_site or is_site_node(child)), i

    behind([(reduction, False)], follow)


class _Quotient(NamedTuple):
    """A division of a scalar on the way from the terms to the loss."""

    node: Any
    divisor: Any


Quotients = tuple[_Quotient, ...]


def _check_constant(quotients: Quotients) -> None:
    if not all(_is_python_number(quotient.divisor) for quotient in quotients):
        raise refusal("it is divided by a tensor, such as a count of valid tokens")


def terms_of_mean(node: Any) -> int:
    """What a mean divides by, if its shapes alone decide that."""
    if nodes.operation(node) == nodes.MEAN:
        return math.prod(input_shapes(node)[0])
    return saved_values.loss_terms(node)


def _check_reduction(
    node: Any, quotients: Quotients, split: Split, loss_reduction: str
) -> dict[Any, float | None]:
    """Refuses a node that is not the mean or sum over samples that `loss_reduction` says.

    Returns its entry of `Terms.counting`. A sum has none.
    """
    kind = nodes.reduction_of(node)
    if kind is None:
        raise refusal(f"{nodes.operation(node)} reduces it to a scalar, and not a mean or a sum")
    samples, shapes, runs = split.samples, input_shapes(node), split.runs_of(node)
    if None in runs:
        raise refusal(
            f"it reduces terms of shape {shapes} that do not split into {samples} samples"
        )
    _check_rows_not_picked(node, shapes[0][0])
    counting: dict[Any, float | None] = {}
    if kind == "mean":
        counting[node] = _checked_mean_divisor(node, split)
    else:
        # A sum that is divided by the number of its samples or terms is a mean. A tensor may be a
        # count of valid terms, which will do only if each sample has as many.
        shape, terms = shapes[0], math.prod(shapes[0])
        counts = {samples, terms}
        if (runs[0] or 0) >= math.prod(shape[1:]):  # The samples lie along the first axis.
            counts |= {shape[0], math.prod(shape[:1] + shape[2:])}
        is_nll = quotients and nodes.operation(node) in nodes.NLL_LOSSES
        valid = {_valid_tokens(node, split) if is_nll else terms}
        for i, (quotient, divisor) in reversed(list(enumerate(quotients))):
            count = float(divisor)
            if count in (counts | valid if _is_python_number(divisor) else valid):
                counting[quotient] = count
                kind, quotients = "mean", quotients[:i] + quotients[i + 1 :]
                break
    _check_constant(quotients)
    if kind == "mean":
        _check_no_selection(node)
    if kind != loss_reduction:
        raise refusal(f"it is a {kind} over samples, but loss_reduction={loss_reduction!r}")
    return counting


def _only_adds(node: Any) -> bool:
    """Whether it joins scalars, or adds them up, with constant weights."""
    joins = family_of(node) in (Family.STACK, Family.CONCATENATE, Family.SELECT)
    return joins or nodes.operation(node) in (nodes.MEAN, nodes.SUM)


def _with_quotient(node: Any, quotients: Quotients) -> Quotients:
    """Refuses a step between scalars that is not linear, and adds it if it is a division."""
    operation, one_input = nodes.operation(node), len(input_shapes(node)) == 1
    first = node.next_functions[0][0] if one_input else None
    if operation == nodes.DIVIDE and one_input and first is not None:
        return (*quotients, _Quotient(node, nodes.saved_operand(node, 1)))
    if operation == nodes.MULTIPLY and one_input:
        if not _is_python_number(nodes.saved_operand(node, 0 if first is None else 1)):
            raise refusal(
                "it is multiplied by a tensor, as a GradScaler does. Write constant weights "
                "as Python numbers, and scale fp16 losses with Clipper(loss_scale=...)"
            )
    elif operation not in nodes.LINEAR and not _only_adds(node):
        raise refusal(f"{operation} is applied after the samples have been added up")
    return quotients


_PENALTIES = {
    *(Family.LEAF, Family.SAME_ORDER, Family.REDUCTION, Family.CONCATENATE, Family.STACK),
    *(Family.MATRIX_TRANSPOSE, Family.TRANSPOSE, Family.PERMUTE),
}


def _check_of_parameters_alone(site: Any) -> None:
    """Refuses a term that the batch may have entered as a constant, as in `table[ids].norm()`."""
    for node in behind([site.next_functions[0][0]]):
        family, shapes = family_of(node), input_shapes(node)
        if family is Family.BROADCAST:
            # Only a constant that is larger than the parameter can have a row for each sample.
            output = tuple(nodes.outputs_of(node)[0].shape)
            is_plain = not output or output in shapes
        elif family is Family.MATRIX_PRODUCT:
            is_plain = len(shapes) == len(node.next_functions)
        else:
            is_plain = family in _PENALTIES
        if not is_plain:
            raise refusal(
                f"a term uses parameters in {nodes.operation(node)} apart from the model's output, "
                "so nothing tells whether it depends on the batch"
            )


class Terms(NamedTuple):
    """The parts of a scalar loss."""

    reductions: set[Any]  # The nodes that turn per-sample terms into scalars.
    common: set[Any]  # The sites where a term of parameters alone is added.
    closed_stacks: set[Any]  # The stacks of scalars that were taken for the samples' losses.
    # The nodes that divide by a multiple of the number of samples, with that multiple if it has
    # been read: to read it again would wait for the device. Else see `terms_of_mean`.
    counting: dict[Any, float | None]


def _is_stack_of_scalars(edge: Edge) -> bool:
    is_join = family_of(edge[0]) in (Family.STACK, Family.CONCATENATE)
    return is_join and all(math.prod(shape) == 1 for shape in input_shapes(edge[0]))


def find_terms(loss: Tensor, split: Split, loss_reduction: str, *, opens_stacks: bool) -> Terms:
    """Returns the parts of the loss, after checking each.

    With `opens_stacks`, a stack of scalars holds terms of the whole batch, and else one a sample.
    """
    found = Terms(set(), set(), set(), {})
    # For each way from the loss to a term: the divisions that are taken for constants.
    constants: set[Any] = set()

    def follow(state: tuple[Any, Quotients]) -> list[Edge]:
        node, quotients = state
        edges = [edge for edge in node.next_functions if edge[0] is not None]
        if type(node) is nodes.node_type(broadcast.Expansion):
            if loss_reduction != "mean":
                raise refusal(
                    "it is a sum over samples with a term of parameters alone, whose share for "
                    "each sample would depend on the batch's size"
                )
            _check_constant(quotients)
            constants.update(quotient.node for quotient in quotients)
            _check_of_parameters_alone(node)
            found.common.add(node)
            return []
        adds_stack = nodes.operation(node) in (nodes.MEAN, nodes.SUM) and _is_stack_of_scalars(
            edges[0]
        )
        if adds_stack and not opens_stacks:
            found.closed_stacks.add(edges[0][0])
            adds_stack = False
        if not adds_stack and any(math.prod(shape) != 1 for shape in input_shapes(node)):
            counting = _check_reduction(node, quotients, split, loss_reduction)
            found.counting.update(counting)
            constants.update(one.node for one in quotients if one.node not in counting)
            found.reductions.add(node)
            return []
        quotients = _with_quotient(node, quotients)
        return [((child, quotients), i) for child, i in edges]

    behind([(loss.grad_fn, ())], follow)
    if constants & found.counting.keys():
        raise refusal(
            "the division that averages a sum over samples also divides another term, whose "
            "weight would depend on the batch's size"
        )
    return found
