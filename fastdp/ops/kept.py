"""Ops for per-sample gradients held in full, each `[B, ...]`, and for the clip factors."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fastdp.ops import checks, formulas
from fastdp.ops.checks import zeros
from fastdp.ops.library import launch, launch_in_place, operator


def _check(grads: Sequence[Tensor]) -> Tensor:
    """Returns the first tensor, whose dtype, device and B the others share."""
    if not grads:
        raise ValueError("grads must hold at least one tensor")
    first = grads[0]
    checks.dense("grads", first, first)
    dtypes = (first.dtype,)
    for grad in grads:
        checks.dense("each of grads", grad, first, dtypes)
        shape = grad.shape
        if not shape or shape[0] != first.shape[0] or 0 in shape[1:]:
            raise ValueError(
                "grads must each have shape [B, ...], with one B and no other empty axis, not "
                f"{[list(grad.shape) for grad in grads]}"
            )
    return first


@operator(formulas.kept_norms)
def kept_norms(grads: Sequence[Tensor]) -> Tensor:
    """Squared norms `[N,B]` of N tensors of per-sample gradients."""
    first = _check(grads)
    shape = (len(grads), first.shape[0])
    return launch("kept_norms", [first], (grads,), lambda: zeros(first, *shape))


@operator(formulas.kept_clipped_sums)
def kept_clipped_sums(grads: Sequence[Tensor], factors: Tensor) -> list[Tensor]:
    """Σ cᵢgᵢ for each tensor. A sample whose factor is zero adds exactly zero."""
    checks.factors(factors, _check(grads))
    return launch(
        "kept_clipped_sums",
        [factors],
        (grads, factors, None),
        lambda: [zeros(grad, *grad.shape[1:]) for grad in grads],
    )


@operator(mutates=["outs"])
def kept_clip_accumulate_(outs: Sequence[Tensor], grads: Sequence[Tensor], factors: Tensor) -> None:
    """Adds each of `kept_clipped_sums(...)` to its buffer, fused."""
    if len(outs) != len(grads):
        raise ValueError(f"outs has {len(outs)} tensors and grads {len(grads)}: pass one of each")
    checks.factors(factors, _check(grads))
    for out, grad in zip(outs, grads, strict=True):
        checks.accumulator("each of outs", out, grad, grad.shape[1:])
    checks.apart("outs", outs)
    launch_in_place("kept_clipped_sums", [factors], (grads, factors, outs), outs)


@operator(formulas.clip_factors)
def clip_factors(squared_norms: Tensor, max_norm: float) -> tuple[Tensor, Tensor]:
    """Clip factors min(1, max_norm/‖gᵢ‖) and norms ‖gᵢ‖, each `[B]`.

    `squared_norms` is `[B]`, or `[N,B]` for N parts that add up. The factor of a sample whose
    squared norm is not finite is zero.
    """
    checks.dense("squared_norms", squared_norms, squared_norms, (torch.float32, torch.float64))
    checks.positive("max_norm", max_norm)
    parts = squared_norms[None] if squared_norms.dim() == 1 else squared_norms
    checks.axes("squared_norms", parts, "N", "B")
    samples = parts.shape[1]
    return launch(
        "clip_factors",
        [parts],
        (parts, max_norm),
        lambda: (parts.new_ones(samples), parts.new_zeros(samples)),
    )
