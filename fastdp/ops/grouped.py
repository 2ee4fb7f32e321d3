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
from fastdp.ops.linear import check_shapes


def _one_each(name: str, values: Sequence[object], activations: Sequence[Tensor]) -> None:
    if len(values) != len(activations):
        raise ValueError(
            f"{name} has {len(values)} entries and activations {len(activations)}: pass one of "
            "each for every layer"
        )


def _check(activations: Sequence[Tensor], output_grads: Sequence[Tensor]) -> None:
    """Checks the lists of layers."""
    if not activations:
        raise ValueError("activations must hold at least one tensor")
    _one_each("output_grads", output_grads, activations)
    first = activations[0]
    checks.dense("activations", first, first)
    checks.all_dense("each of activations", activations, first, (first.dtype,))
    checks.all_dense("output_grads", output_grads, first, (first.dtype,))
    pairs = zip(map(checks.shape_of, activations), map(checks.shape_of, output_grads), strict=True)
    for a, g in checks.distinct(pairs, first):
        check_shapes(a, g)
        if a[0] != first.shape[0] or 0 in (a[1], a[2], g[2]):
            raise ValueError(
                f"every layer must have {first.shape[0]} samples, like the first, and no other "
                f"empty axis, not shapes {list(a)} and {list(g)}"
            )


def _weight_shapes(
    activations: Sequence[Tensor], output_grads: Sequence[Tensor]
) -> list[tuple[int, int]]:
    return [(g.shape[2], a.shape[2]) for a, g in zip(activations, output_grads, strict=True)]


def marked_ghost_norms(
    activations: Sequence[Tensor], output_grads: Sequence[Tensor], biases: Sequence[bool]
) -> tuple[Tensor, Tensor]:
    """`grouped_ghost_norms`, with the norms as `numerics.marked` returns them. This is internal."""
    _check(activations, output_grads)
    _one_each("biases", biases, activations)
    first = activations[0]

    def blank() -> tuple[Tensor, Tensor]:
        width = sum(g.shape[2] for g, bias in zip(output_grads, biases, strict=True) if bias)
        return zeros(first, len(activations), first.shape[0]), zeros(first, first.shape[0], width)

    args = list(activations), list(output_grads), list(biases)
    return launch("grouped_ghost_norms", [first], args, blank)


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


def clipped_sums(
    activations: Sequence[Tensor],
    output_grads: Sequence[Tensor],
    factors: Tensor,
    outs: Sequence[Tensor] | None,
) -> list[Tensor]:
    """The two ops below, with factors that may be `[B,N]`, for each layer. This is internal."""
    _check(activations, output_grads)
    checks.factors(factors, activations[0], len(activations))
    args = activations, output_grads, factors, outs

    def blank() -> list[Tensor]:
        return [zeros(factors, *shape) for shape in _weight_shapes(activations, output_grads)]

    if outs is None:
        return launch("grouped_clipped_sums", [factors], args, blank)
    _one_each("outs", outs, activations)
    for out, shape in zip(outs, _weight_shapes(activations, output_grads), strict=True):
        checks.accumulator("each of outs", out, factors, shape)
    checks.apart("outs", outs)
    launch_in_place("grouped_clipped_sums", [factors], args, outs)
    return list(outs)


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
    checks.axes("factors", factors, "B")
    return clipped_sums(activations, output_grads, factors, None)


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
    checks.axes("factors", factors, "B")
    clipped_sums(activations, output_grads, factors, outs)
