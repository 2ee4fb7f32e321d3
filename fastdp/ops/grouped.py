"""Ops for lists of linear layers, which share a few launches on a GPU.

Layer n has activations `[B,Tₙ,dₙ]` and output gradients `[B,Tₙ,pₙ]`. All have one B, dtype and
device, and no other axis is empty.
"""

import functools
from collections.abc import Sequence

from torch import Tensor

from fastdp.ops import checks, formed, formulas
from fastdp.ops.checks import zeros
from fastdp.ops.library import launch, launch_in_place, operator
from fastdp.ops.linear import check_rows


def _one_each(name: str, values: Sequence[object], activations: Sequence[Tensor]) -> None:
    if len(values) != len(activations):
        raise ValueError(
            f"{name} has {len(values)} entries and activations {len(activations)}: pass one of "
            "each for every layer"
        )


def _check(activations: Sequence[Tensor], output_grads: Sequence[Tensor]) -> list[tuple[int, int]]:
    """Checks the lists of layers, and returns each weight's shape."""
    if not activations:
        raise ValueError("activations must hold at least one tensor")
    _one_each("output_grads", output_grads, activations)
    first, shapes = activations[0], []
    for a, g in zip(activations, output_grads, strict=True):
        samples, p, d = check_rows(a, g)
        checks.dense("each of activations", a, first, (first.dtype,))
        if samples != first.shape[0] or 0 in (a.shape[1], d, p):
            raise ValueError(
                f"every layer must have {first.shape[0]} samples, like the first, and no other "
                f"empty axis, not shapes {list(a.shape)} and {list(g.shape)}"
            )
        shapes.append((p, d))
    return shapes


def marked_ghost_norms(
    activations: Sequence[Tensor], output_grads: Sequence[Tensor], biases: Sequence[bool]
) -> tuple[Tensor, Tensor]:
    """`grouped_ghost_norms`, with the norms as `numerics.marked` returns them. This is internal."""
    shapes = _check(activations, output_grads)
    _one_each("biases", biases, activations)
    first = activations[0]
    samples, width = first.shape[0], sum(p for (p, _), b in zip(shapes, biases, strict=True) if b)
    return launch(
        "grouped_ghost_norms",
        [first],
        (list(activations), list(output_grads), list(biases)),
        lambda: (zeros(first, len(shapes), samples), zeros(first, samples, width)),
    )


@operator(formulas.grouped_ghost_norms)
def grouped_ghost_norms(
    activations: Sequence[Tensor], output_grads: Sequence[Tensor], biases: Sequence[bool]
) -> tuple[Tensor, Tensor]:
    """Computes `linear_ghost_norms` for N linear layers, and their biases' per-sample gradients.

    Layer n has activations `[B,Tₙ,dₙ]` and output gradients `[B,Tₙ,pₙ]`, and `biases[n]` says
    whether it has a bias. All layers share B and one dtype.

    Returns the weights' squared norms `[N,B]`, and the gradients Σₜ Gᵢ[t] of
    the biases, concatenated to `[B, Σp]`. The norms leave the biases out: pass the second result to
    `kept_norms`.

    Raises:
        ValueError: If the lists are empty or differ in length, or an axis other than B is empty.

    Example:
        >>> import torch
        >>> from fastdp import ops
        >>> a, g = torch.tensor([[[3.0, 4.0]]]), torch.ones(1, 1, 1)
        >>> squares, bias_grads = ops.grouped_ghost_norms([a, a], [g, 2 * g], [False, True])
        >>> squares.round(decimals=2).tolist(), bias_grads.tolist()
        ([[25.0], [100.0]], [[2.0]])
    """
    marked, bias_grads = marked_ghost_norms(activations, output_grads, biases)
    form = functools.partial(formed.grouped_formed, activations, output_grads)
    return formed.upper_bounds(marked, form, [a.shape[1] for a in activations]), bias_grads


@operator(formulas.grouped_clipped_sums)
def grouped_clipped_sums(
    activations: Sequence[Tensor], output_grads: Sequence[Tensor], factors: Tensor
) -> list[Tensor]:
    """Computes the clipped sum Σ cᵢGᵢᵀAᵢ of each of N linear layers, with the same `factors [B]`.

    The lists and the errors are those of `grouped_ghost_norms`. Returns a list of N tensors
    `[pₙ,dₙ]`. A sample whose factor is zero adds exactly zero.

    Example:
        >>> import torch
        >>> from fastdp import ops
        >>> a, g = torch.tensor([[[3.0, 4.0]]]), torch.ones(1, 1, 1)
        >>> first, second = ops.grouped_clipped_sums([a, a], [g, 2 * g], torch.tensor([0.5]))
        >>> first.tolist(), second.tolist()
        ([[1.5, 2.0]], [[3.0, 4.0]])
    """
    shapes = _check(activations, output_grads)
    checks.factors(factors, activations[0])
    return launch(
        "grouped_clipped_sums",
        [factors],
        (activations, output_grads, factors, None),
        lambda: [zeros(factors, *shape) for shape in shapes],
    )


@operator(mutates=["outs"])
def grouped_clip_accumulate_(
    outs: Sequence[Tensor],
    activations: Sequence[Tensor],
    output_grads: Sequence[Tensor],
    factors: Tensor,
) -> None:
    """Adds the clipped sum Σ cᵢGᵢᵀAᵢ of each linear layer n to `outs[n] [pₙ,dₙ]` in place.

    The other arguments and the guarantee are those of `grouped_clipped_sums`.

    Raises:
        ValueError: If `outs` does not hold one tensor for each layer, or holds one twice.

    Example:
        >>> import torch
        >>> from fastdp import ops
        >>> out, a, g = torch.ones(1, 2), torch.tensor([[[3.0, 4.0]]]), torch.ones(1, 1, 1)
        >>> ops.grouped_clip_accumulate_([out], [a], [g], torch.tensor([0.5]))
        >>> out.tolist()
        [[2.5, 3.0]]
    """
    shapes = _check(activations, output_grads)
    _one_each("outs", outs, activations)
    checks.factors(factors, activations[0])
    for out, shape in zip(outs, shapes, strict=True):
        checks.accumulator("each of outs", out, factors, shape)
    checks.apart("outs", outs)
    args = (activations, output_grads, factors, outs)
    launch_in_place("grouped_clipped_sums", [factors], args, outs)
