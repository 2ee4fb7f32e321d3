"""Ops for lists of linear layers, which share a few launches on a GPU.

Layer n has activations `[B,Tₙ,dₙ]` and output gradients `[B,Tₙ,pₙ]`. All have one B, dtype and
device, and no other axis is empty.
"""

from collections.abc import Sequence

from torch import Tensor

from fastdp.ops import checks, formulas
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
    """Returns each weight's shape."""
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


@operator(formulas.grouped_ghost_norms)
def grouped_ghost_norms(
    activations: Sequence[Tensor], output_grads: Sequence[Tensor], biases: Sequence[bool]
) -> tuple[Tensor, Tensor]:
    """`linear_ghost_norms` of N layers, `[N,B]`, and the per-sample gradients of their biases.

    `biases` says which layers have one. Their gradients Σₜ Gᵢ[t] stand side by side, `[B, Σp]`, and
    are no part of the norms.
    """
    shapes = _check(activations, output_grads)
    _one_each("biases", biases, activations)
    first = activations[0]
    samples, width = first.shape[0], sum(p for (p, _), b in zip(shapes, biases, strict=True) if b)
    return launch(
        "grouped_ghost_norms",
        [first],
        (activations, output_grads, biases),
        lambda: (zeros(first, len(shapes), samples), zeros(first, samples, width)),
    )


@operator(formulas.grouped_clipped_sums)
def grouped_clipped_sums(
    activations: Sequence[Tensor], output_grads: Sequence[Tensor], factors: Tensor
) -> list[Tensor]:
    """Σ cᵢgᵢ `[p,d]` of each layer. A sample whose factor is zero adds exactly zero."""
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
    """Adds each of `grouped_clipped_sums(...)` to its buffer, fused."""
    shapes = _check(activations, output_grads)
    _one_each("outs", outs, activations)
    checks.factors(factors, activations[0])
    for out, shape in zip(outs, shapes, strict=True):
        checks.accumulator("each of outs", out, factors, shape)
    checks.apart("outs", outs)
    args = (activations, output_grads, factors, outs)
    launch_in_place("grouped_clipped_sums", [factors], args, outs)
