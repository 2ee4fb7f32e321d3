"""Finds the per-sample terms inside a scalar loss, or refuses the loss.

A scalar can be clipped exactly if it is a constant-weighted sum of means (or sums) of batch-first
terms. Anything else, such as a root of the mean or a division by a count of valid tokens, makes
one sample's gradient depend on the others.
"""

import math
from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor

from fastdp.clipping import graph, site
from fastdp.clipping.layouts import Regular
from fastdp.clipping.objective import Objective
from fastdp.errors import FastDPError

_LINEAR = {"Add", "Sub", "Rsub", "Neg", "ToCopy", "Clone", "Alias", "View", "Squeeze"}
_MEAN, _SUM = 1, 2  # As torch's loss functions number their reductions.


def refusal(cause: str) -> FastDPError:
    return FastDPError(
        f"loss.backward() cannot clip this loss exactly: {cause}. Compute one loss per sample "
        "(reduction='none') and call clipper.backward(losses)."
    )


def _input_shapes(node: Any) -> list[tuple[int, ...]]:
    edges = node.next_functions
    return [tuple(child._input_metadata[i].shape) for child, i in edges if child is not None]


def _is_python_number(operand: Any) -> bool:
    """Torch wraps a number in a tensor that, unlike any other, yields in type promotion."""
    if not isinstance(operand, Tensor):
        return True
    narrow = torch.float16 if operand.is_floating_point() else torch.int8
    promoted = torch.result_type(operand, torch.empty((), dtype=narrow))
    return operand.dtype in (torch.float64, torch.int64) and promoted == narrow


def _check_mean_divisor(node: Any) -> None:
    if not graph.operation(node).startswith("NllLoss"):
        return
    if node._saved_weight is not None:
        raise refusal("it is divided by the batch's total class weight, which depends on the data")
    if (node._saved_target == node._saved_ignore_index).any():
        raise refusal(
            "it is averaged over the batch's valid tokens (ignore_index), a count that depends on "
            "the data"
        )


def _check_no_selection(node: Any) -> None:
    """Looks along the steps that lead to a mean, back to the last DP layer."""
    seen: set[Any] = set()
    waiting = [node]
    while waiting:
        node = waiting.pop()
        operation = graph.operation(node)
        first_index = node._saved_indices[0] if operation == "Index" else None
        if operation == "MaskedSelect" or getattr(first_index, "dtype", None) == torch.bool:
            raise refusal("it is a mean over terms chosen by a mask, such as the valid tokens")
        children = {child for child, _ in node.next_functions if child is not None}
        if not any(map(site.is_site_node, children)):
            waiting += children - seen
            seen |= children


def _check_rows_not_picked(node: Any, rows: int) -> None:
    """Rows that were picked by the data need not be equally many for each sample."""
    seen, waiting = set(), [(node, False)]
    while waiting:
        node, in_layer = waiting.pop()
        if in_layer and graph.operation(node) in ("Index", "IndexSelect", "MaskedSelect"):
            first = getattr(node, "_saved_indices", [None])[0]
            if _input_shapes(node)[0][0] != rows or getattr(first, "dtype", None) == torch.bool:
                raise refusal("its terms come from rows that were picked by a mask or an index")
        for child, i in node.next_functions:
            if child is not None and child not in seen:
                seen.add(child)
                shape = child._input_metadata[i].shape
                if 0 < len(shape) <= 2 and shape[0] == rows:
                    waiting.append((child, in_layer or site.is_site_node(child)))


def _check_reduction(node: Any, divisors: list[Any], samples: int, loss_reduction: str) -> None:
    operation = graph.operation(node)
    kind = {"Mean": _MEAN, "Sum": _SUM}.get(operation) or getattr(node, "_saved_reduction", None)
    if kind not in (_MEAN, _SUM):
        raise refusal(f"{operation} reduces it to a scalar, and not a mean or a sum")
    shapes = _input_shapes(node)
    if any(not shape or shape[0] % samples for shape in shapes):
        raise refusal(
            f"it reduces terms of shape {shapes} that do not split into {samples} samples"
        )
    _check_rows_not_picked(node, shapes[0][0])
    if kind == _MEAN:
        _check_mean_divisor(node)
    else:
        # A sum that is divided by the number of its samples or terms is a mean. A tensor may be a
        # count of valid terms, which is that number only if it counts them all.
        shape, terms = shapes[0], math.prod(shapes[0])
        counts = {samples, shape[0], terms, math.prod(shape[:1] + shape[2:])}
        for i, divisor in reversed(list(enumerate(divisors))):
            if float(divisor) in (counts if _is_python_number(divisor) else {terms}):
                kind, divisors = _MEAN, divisors[:i] + divisors[i + 1 :]
                break
    if not all(map(_is_python_number, divisors)):
        raise refusal("it is divided by a tensor, such as a count of valid tokens")
    if kind == _MEAN:
        _check_no_selection(node)
    if (kind == _MEAN) != (loss_reduction == "mean"):
        found = "mean" if kind == _MEAN else "sum"
        raise refusal(f"it is a {found} over samples, but loss_reduction={loss_reduction!r}")


def find_reductions(loss: Tensor, samples: int, loss_reduction: str) -> set[Any]:
    """The graph's nodes that turn per-sample terms into scalars."""
    reductions = set()
    waiting: list[tuple[Any, list[Any]]] = [(loss.grad_fn, [])]
    while waiting:
        node, divisors = waiting.pop()
        operation, shapes = graph.operation(node), _input_shapes(node)
        if any(math.prod(shape) != 1 for shape in shapes):
            _check_reduction(node, divisors, samples, loss_reduction)
            reductions.add(node)
            continue
        if operation == "Div" and len(shapes) == 1 and node.next_functions[0][0] is not None:
            divisors = [*divisors, node._saved_other]
        elif operation == "Mul" and len(shapes) == 1:
            factor = node._saved_other if node.next_functions[0][0] else node._saved_self
            if not _is_python_number(factor):
                raise refusal(
                    "it is multiplied by a tensor, as a GradScaler does. Write constant weights "
                    "as Python numbers, and scale fp16 losses with Clipper(loss_scale=...)"
                )
        elif operation not in _LINEAR:
            raise refusal(f"{operation} is applied after the samples have been added up")
        waiting += [(child, divisors) for child, _ in node.next_functions if child is not None]
    return reductions


class ScalarObjective(Objective):
    """Switches samples off where their terms enter the reductions."""

    reductions: Collection[Any] = ()

    def mixed(self, parameter: Tensor) -> FastDPError:
        return FastDPError(
            f"{super().mixed(parameter)} Under loss.backward(), the terms must also be batch-first."
        )

    def check_anchor(self, first: site.SiteNode) -> None:
        """The terms are taken to be batch-first, and other layouts would only echo that guess."""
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
        receiver: site.Receiver,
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
