"""Internal ops that form the gradients of marked samples (see `kernels/numerics.py`).

Each takes the samples whose factor is not zero. Without `out` it returns their squared norms, and
with `out` it adds their clipped sum to that. The caller has checked the arguments.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fastdp.kernels import numerics
from fastdp.kernels.geometry import ConvGeometry
from fastdp.ops.checks import has_data
from fastdp.ops.library import launch


def _run(kernel: str, args: tuple[Any, ...], out: Tensor | None, like: Tensor) -> Tensor:
    return launch(kernel, args[:2], (*args, out), lambda: like * 0 if out is None else out)


def linear_formed(
    a: Tensor, g: Tensor, mask: Tensor | None, factors: Tensor, out: Tensor | None = None
) -> Tensor:
    mask = None if mask is None else mask.to(factors.dtype)
    return _run("linear_formed", (a, g, mask, factors), out, factors)


def conv_formed(
    x: Tensor, g: Tensor, geometry: ConvGeometry, factors: Tensor, out: Tensor | None = None
) -> Tensor:
    return _run("conv_formed", (x, g, geometry, factors), out, factors)


def segment_formed(
    a: Tensor, g: Tensor, order: Tensor, bounds: Tensor, factors: Tensor, out: Tensor | None = None
) -> Tensor:
    """`factors [n]` are equal within a segment. `out [M,p,d]` takes S/M segments to a matrix."""
    count = len(bounds) - 1
    each = count if out is None else count // len(out)
    args = (a, g, order.contiguous(), bounds.contiguous(), each, factors.contiguous())
    return _run("segment_formed", args, out, factors.new_zeros(count))


def grouped_formed(
    activations: Sequence[Tensor],
    output_grads: Sequence[Tensor],
    factors: Tensor,
    outs: Sequence[Tensor] | None = None,
) -> Any:
    """Without `outs`, returns `[N,B]`."""
    args = (list(activations), list(output_grads), factors, outs and list(outs))
    return launch(
        "grouped_formed", [factors], args, lambda: factors.new_zeros(len(activations), len(factors))
    )


def rows_with_marks(marked: Tensor) -> list[int] | None:
    """Which rows of `[N,B]` have a marked sample, or None if to look would make the host wait."""
    if not marked.is_cpu:
        return None
    if not has_data(marked) or marked.min().item() >= 0:
        return []
    return (marked < 0).any(-1).view(-1).nonzero()[:, 0].tolist()


def resolved(marked: Tensor, form: Callable[[Tensor], Tensor]) -> tuple[Tensor, Tensor | None]:
    """Replaces the marked samples' entries of `[B]` or `[N,B]` by the squared norms from `form`.

    It also returns 1 for those samples and 0 for the others, or None if the host sees only zeros.
    """
    if rows_with_marks(marked) == []:
        return marked, None
    least = marked if marked.dim() == 1 else marked.amin(0)
    is_marked = torch.lt(least, 0, out=torch.empty_like(least))
    # `form` gives the other samples zero.
    return torch.maximum(form(is_marked), marked), is_marked


def upper_bounds(
    marked: Tensor, form: Callable[[Tensor], Tensor], rows: Sequence[int], slack: float = 1.0
) -> Tensor:
    """`resolved` with a margin, for callers that add up all samples with the ordinary sums.

    `rows` has each layer's T. A single row cannot cancel, so its bound is good as it is.
    """
    if max(rows) == 1:
        return marked.abs()
    squares, is_marked = resolved(marked, form)
    if is_marked is None:
        return squares
    diagonals = (-marked).clamp(min=0) * (numerics.CANCELLATION * slack)
    layers = zip(torch.atleast_2d(squares), torch.atleast_2d(diagonals), rows, strict=True)
    return torch.stack([numerics.with_sum_margin(*layer) for layer in layers]).view(marked.shape)
