"""Finds the per-sample terms inside a scalar loss, or refuses the loss.

A scalar can be clipped exactly if it is a constant-weighted sum of means (or sums) of batch-first
terms. Anything else, such as a root of the mean or a division by a count of valid tokens, makes
one sample's gradient depend on the others.
"""

import math
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from fastdp._engine.graph import Edge, behind, is_site_node
from fastdp._engine.objective import Objective
from fastdp._engine.parameters import Slots
from fastdp._engine.rows.layouts import Regular
from fastdp._engine.sites import contract
from fastdp._torch_compat import nodes
from fastdp.errors import FastDPError


def refusal(cause: str) -> FastDPError:
    """The error for a scalar loss that cannot be clipped."""
    return FastDPError(
        f"loss.backward() cannot clip this loss exactly: {cause}. Compute one loss per sample "
        "(reduction='none') and call clipper.backward(losses)."
    )


def _input_shapes(node: Any) -> list[tuple[int, ...]]:
    edges = node.next_functions
    return [tuple(nodes.outputs_of(child)[i].shape) for child, i in edges if child is not None]


def _is_python_number(operand: Any) -> bool:
    """Tells a number from a tensor. Torch saves it as a tensor that yields in type promotion."""
    if not isinstance(operand, Tensor):
        return True
    narrow = torch.float16 if operand.is_floating_point() else torch.int8
    promoted = torch.result_type(operand, torch.empty((), dtype=narrow))
    return operand.dtype in (torch.float64, torch.int64) and promoted == narrow


def _check_mean_divisor(node: Any) -> None:
    """Refuses a cross-entropy whose mean has a divisor that depends on the data."""
    if nodes.operation(node) not in nodes.NLL_LOSSES:
        return
    target, class_weights, ignore_index = nodes.nll_arguments(node)
    if class_weights is not None:
        raise refusal("it is divided by the batch's total class weight, which depends on the data")
    if (target == ignore_index).any():
        raise refusal(
            "it is averaged over the batch's valid tokens (ignore_index), a count that depends on "
            "the data"
        )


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
        if selects and (_input_shapes(node)[0][0] != rows or _is_indexed_by_mask(node)):
            raise refusal("its terms come from rows that were picked by a mask or an index")
        for child, i in node.next_functions:
            shape = [] if child is None else nodes.outputs_of(child)[i].shape
            if 0 < len(shape) <= 2 and shape[0] == rows:
                yield (child, behind_site or is_site_node(child)), i

    behind([(reduction, False)], follow)


def _check_reduction(
    node: Any, divisors: tuple[Any, ...], samples: int, loss_reduction: str
) -> None:
    """Refuses a node that is not the mean or sum over samples that `loss_reduction` says."""
    kind = nodes.reduction_of(node)
    if kind is None:
        raise refusal(f"{nodes.operation(node)} reduces it to a scalar, and not a mean or a sum")
    shapes = _input_shapes(node)
    if any(not shape or shape[0] % samples for shape in shapes):
        raise refusal(
            f"it reduces terms of shape {shapes} that do not split into {samples} samples"
        )
    _check_rows_not_picked(node, shapes[0][0])
    if kind == "mean":
        _check_mean_divisor(node)
    else:
        # A sum that is divided by the number of its samples or terms is a mean. A tensor may be a
        # count of valid terms, which is that number only if it counts them all.
        shape, terms = shapes[0], math.prod(shapes[0])
        counts = {samples, shape[0], terms, math.prod(shape[:1] + shape[2:])}
        for i, divisor in reversed(list(enumerate(divisors))):
            if float(divisor) in (counts if _is_python_number(divisor) else {terms}):
                kind, divisors = "mean", divisors[:i] + divisors[i + 1 :]
                break
    if not all(map(_is_python_number, divisors)):
        raise refusal("it is divided by a tensor, such as a count of valid tokens")
    if kind == "mean":
        _check_no_selection(node)
    if kind != loss_reduction:
        raise refusal(f"it is a {kind} over samples, but loss_reduction={loss_reduction!r}")


def _with_divisor(node: Any, divisors: tuple[Any, ...]) -> tuple[Any, ...]:
    """Refuses a step between scalars that is not linear, and adds its divisor if it has one."""
    operation, one_input = nodes.operation(node), len(_input_shapes(node)) == 1
    first = node.next_functions[0][0] if one_input else None
    if operation == nodes.DIVIDE and one_input and first is not None:
        return (*divisors, nodes.saved_operand(node, 1))
    if operation == nodes.MULTIPLY and one_input:
        if not _is_python_number(nodes.saved_operand(node, 0 if first is None else 1)):
            raise refusal(
                "it is multiplied by a tensor, as a GradScaler does. Write constant weights "
                "as Python numbers, and scale fp16 losses with Clipper(loss_scale=...)"
            )
    elif operation not in nodes.LINEAR:
        raise refusal(f"{operation} is applied after the samples have been added up")
    return divisors


def find_reductions(loss: Tensor, samples: int, loss_reduction: str) -> set[Any]:
    """Returns the nodes that turn per-sample terms into scalars, after checking each."""
    reductions = set()

    def follow(state: tuple[Any, tuple[Any, ...]]) -> list[Edge]:
        node, divisors = state
        if any(math.prod(shape) != 1 for shape in _input_shapes(node)):
            _check_reduction(node, divisors, samples, loss_reduction)
            reductions.add(node)
            return []
        divisors = _with_divisor(node, divisors)
        return [((child, divisors), i) for child, i in node.next_functions if child is not None]

    behind([(loss.grad_fn, ())], follow)
    return reductions


class ScalarObjective(Objective):
    """A scalar loss. The probe switches samples off where their terms enter the reductions."""

    reductions: Collection[Any] = ()

    def mixed(self, parameter: Tensor, how: str) -> FastDPError:
        batch_first = "Under loss.backward(), the terms of the loss must also be batch-first."
        return super().mixed(parameter, f"{how} {batch_first}")

    def check_anchor(self, first: contract.SiteNode) -> None:
        """Refuses a batch whose first site does not confirm that the terms are batch-first.

        The probe assumes that they are, so its layouts would only echo that assumption.
        """
        layout = first.layout
        assert layout is not None
        if layout == Regular(0, self.samples):
            return
        shapes = [shape for node in self.reductions for shape in _input_shapes(node)]
        ambiguous = layout.axis > 0 and first.shape[0] == self.samples
        if ambiguous or any(shape[0] != self.samples for shape in shapes):
            name = self.slot(first.leaves[0]).name
            raise refusal(
                f"the rows at parameter {name!r} are not batch-first, so nothing tells which of "
                "its terms belong to which sample"
            )

    def backward(
        self,
        receiver: contract.Receiver,
        *,
        only: Tensor | None = None,
        leaves: Sequence[Tensor] | None = None,
    ) -> None:
        if only is None:
            return super().backward(receiver, leaves=leaves)

        def switch_off(grads: tuple[Tensor | None, ...], _: Any) -> tuple[Tensor | None, ...]:
            return tuple(
                None
                if grad is None
                else (grad.reshape(len(only), -1) * only.to(grad.device)[:, None]).view(grad.shape)
                for grad in grads
            )

        hooks = [node.register_hook(switch_off) for node in self.reductions]
        try:
            super().backward(receiver, leaves=leaves)
        finally:
            for hook in hooks:
                hook.remove()


def objective_of(
    loss: Tensor,
    batch_sizes: list[int | None],
    options: dict[str, Any],
    loss_reduction: str,
    loss_scale: float,
    slots: Slots,
) -> ScalarObjective | None:
    """Checks `loss.backward(**options)`. Returns None if it reaches no parameter in `slots`.

    `batch_sizes` has the first axis of the input of each forward call behind the loss.
    """
    samples, *other_sizes = set(batch_sizes)
    seed = loss_scale * (max(samples or 1, 1) if loss_reduction == "mean" else 1)
    objective = ScalarObjective(loss, samples or 0, seed, slots)
    if not objective.reached:
        return None
    for option, value in options.items():
        if value is not None and value is not False:
            raise refusal(f"it was given {option}")
    if samples is None or other_sizes or loss.numel() != 1:
        raise refusal("it is not a scalar over one batch, the first axis of the model's input")
    if samples > 1:
        objective.reductions = find_reductions(loss, samples, loss_reduction)
    if len(batch_sizes) > 1 and len(objective.reductions) != 1:
        raise refusal("it adds up several forward calls, whose samples may or may not differ")
    return objective
