"""Ops for per-sample gradients held in full, each `[B, ...]`, and for the clip factors."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fastdp.ops import checks, formulas
from fastdp.ops.checks import zeros
from fastdp.ops.library import launch, launch_in_place, operator


def _check(grads: Sequence[Tensor]) -> Tensor:
    """Checks the list, and returns its first tensor, whose dtype, device and B the others share."""
    if not grads:
        raise ValueError("grads must hold at least one tensor")
    first = grads[0]
    checks.dense("grads", first, first)
    checks.all_dense("each of grads", grads, first, (first.dtype,))
    for shape in checks.distinct(map(checks.shape_of, grads), first):
        if not shape or shape[0] != first.shape[0] or 0 in shape[1:]:
            raise ValueError(
                "grads must each have shape [B, ...], with one B and no other empty axis, not "
                f"{[list(grad.shape) for grad in grads]}"
            )
    return first


@operator(formulas.kept_norms)
def kept_norms(grads: Sequence[Tensor]) -> Tensor:
    """Computes the squared norm ‖gᵢ‖² of each sample in each of N tensors of per-sample gradients.

    Each tensor is `[B, ...]`, and all share B and one dtype. Returns `[N,B]`. The norms are taken
    of the given values, so they need no margin.

    Raises:
        ValueError: If the list is empty, or an axis other than B is.

    Example:
        >>> import torch
        >>> from fastdp import ops
        >>> ops.kept_norms([torch.tensor([[3.0, 4.0], [1.0, 0.0]]), torch.ones(2, 3)]).tolist()
        [[25.0, 1.0], [3.0, 3.0]]
    """
    first = _check(grads)
    shape = (len(grads), first.shape[0])
    return launch("kept_norms", [first], (grads,), lambda: zeros(first, *shape))


def clipped_sums(
    grads: Sequence[Tensor], factors: Tensor, outs: Sequence[Tensor] | None
) -> list[Tensor]:
    """The two ops below, with factors that may be `[B,N]`, for each tensor. This is internal."""
    if outs is not None and len(outs) != len(grads):
        raise ValueError(f"outs has {len(outs)} tensors and grads {len(grads)}: pass one of each")
    checks.factors(factors, _check(grads), len(grads))
    args = grads, factors, outs
    if outs is None:
        return launch(
            "kept_clipped_sums", [factors], args, lambda: [zeros(x, *x.shape[1:]) for x in grads]
        )
    for out, grad in zip(outs, grads, strict=True):
        checks.accumulator("each of outs", out, grad, grad.shape[1:])
    checks.apart("outs", outs)
    launch_in_place("kept_clipped_sums", [factors], args, outs)
    return list(outs)


@operator(formulas.kept_clipped_sums)
def kept_clipped_sums(grads: Sequence[Tensor], factors: Tensor) -> list[Tensor]:
    """Computes the clipped sum Σ cᵢgᵢ of each tensor of per-sample gradients.

    Takes `factors [B]`; the list and the errors are those of `kept_norms`. Returns one sum for each
    tensor, in its shape without the first axis. A sample whose factor is zero adds exactly zero.

    Example:
        >>> import torch
        >>> from fastdp import ops
        >>> grads = torch.tensor([[3.0, 4.0], [1.0, 0.0]])
        >>> ops.kept_clipped_sums([grads], torch.tensor([0.5, 1.0]))[0].tolist()
        [2.5, 2.0]
    """
    checks.axes("factors", factors, "B")
    return clipped_sums(grads, factors, None)


@operator(mutates=["outs"])
def kept_clip_accumulate_(outs: Sequence[Tensor], grads: Sequence[Tensor], factors: Tensor) -> None:
    """Adds the clipped sum Σ cᵢgᵢ of each `grads[n] [B, ...]` to `outs[n] [...]` in place.

    The other arguments and the guarantee are those of `kept_clipped_sums`.

    Raises:
        ValueError: If `outs` and `grads` differ in length, or `outs` holds a tensor twice.

    Example:
        >>> import torch
        >>> from fastdp import ops
        >>> out, grads = torch.ones(2), torch.tensor([[3.0, 4.0], [1.0, 0.0]])
        >>> ops.kept_clip_accumulate_([out], [grads], torch.tensor([0.5, 1.0]))
        >>> out.tolist()
        [3.5, 3.0]
    """
    checks.axes("factors", factors, "B")
    clipped_sums(grads, factors, outs)


@operator(formulas.clip_factors)
def clip_factors(squared_norms: Tensor, max_norm: float) -> tuple[Tensor, Tensor]:
    """Computes the clip factors cᵢ = min(1, max_norm/‖gᵢ‖) from squared norms.

    `squared_norms` is `[B]`, or `[N,B]` for N parts, such as layers, that are added up. It is fp32
    or float64. Returns the factors and the norms ‖gᵢ‖, each `[B]` and of that dtype.

    The factor is zero, so that the sample adds nothing to a sum, if its squared norm is negative or
    not finite. It is also zero if it would be subnormal, since rounding could then double it.

    Raises:
        ValueError: If `max_norm` is not finite and above zero.

    Example:
        >>> import torch
        >>> from fastdp import ops
        >>> factors, norms = ops.clip_factors(torch.tensor([16.0, 0.25, torch.inf]), max_norm=1.0)
        >>> factors.tolist(), norms.tolist()
        ([0.25, 1.0, 0.0], [4.0, 0.5, inf])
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
