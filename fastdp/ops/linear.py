"""Ops for linear layers: activations `[B,T,d]`, output gradients `[B,T,p]`, gᵢ = GᵢᵀAᵢ."""

from torch import Tensor

from fastdp.ops import checks, formulas
from fastdp.ops.checks import zeros
from fastdp.ops.library import launch, launch_in_place, operator


def check_rows(activations: Tensor, output_grads: Tensor) -> tuple[int, int, int]:
    """Returns B, p and d."""
    checks.dense("activations", activations, activations)
    checks.dense("output_grads", output_grads, activations, (activations.dtype,))
    checks.axes("activations", activations, "B", "T", "d")
    checks.axes("output_grads", output_grads, "B", "T", "p")
    (samples, rows, d), p = activations.shape, output_grads.shape[2]
    checks.shape("output_grads", output_grads, (samples, rows, p))
    return samples, p, d


@operator(formulas.linear_ghost_norms)
def linear_ghost_norms(activations: Tensor, output_grads: Tensor) -> Tensor:
    """Squared norms ‖gᵢ‖² `[B]` as ⟨AAᵀ, GGᵀ⟩, raised by a margin for rounding."""
    samples, _, _ = check_rows(activations, output_grads)
    data = (activations, output_grads)
    return launch("linear_ghost_norms", data, data, lambda: zeros(activations, samples))


@operator(formulas.linear_stream_norms)
def linear_stream_norms(
    activations: Tensor, output_grads: Tensor, mask: Tensor | None = None
) -> Tensor:
    """Squared norms ‖mask ⊙ gᵢ‖² `[B]` from tiles of gᵢ that are not kept. `mask` is `[p,d]`."""
    samples, p, d = check_rows(activations, output_grads)
    if mask is not None:
        checks.dense("mask", mask, activations)
        checks.shape("mask", mask, (p, d))
        mask = mask.to(checks.wide(activations.dtype))
    data = (activations, output_grads)
    return launch("linear_stream_norms", data, (*data, mask), lambda: zeros(activations, samples))


@operator(formulas.linear_sample_grads)
def linear_sample_grads(activations: Tensor, output_grads: Tensor) -> tuple[Tensor, Tensor]:
    """The gradients gᵢ `[B,p,d]` and their squared norms `[B]`."""
    samples, p, d = check_rows(activations, output_grads)
    data = (activations, output_grads)
    return launch(
        "linear_sample_grads",
        data,
        data,
        lambda: (zeros(activations, samples, p, d), zeros(activations, samples)),
    )


@operator(formulas.linear_clipped_sum)
def linear_clipped_sum(activations: Tensor, output_grads: Tensor, factors: Tensor) -> Tensor:
    """Σ cᵢgᵢ `[p,d]`. A sample whose factor is zero adds exactly zero, even if it holds NaN."""
    _, p, d = check_rows(activations, output_grads)
    checks.factors(factors, activations)
    data = (activations, output_grads, factors)
    return launch("linear_clipped_sum", data, (*data, None), lambda: zeros(activations, p, d))


@operator(mutates=["out"])
def linear_clip_accumulate_(
    out: Tensor, activations: Tensor, output_grads: Tensor, factors: Tensor
) -> None:
    """`out += linear_clipped_sum(...)`, fused."""
    _, p, d = check_rows(activations, output_grads)
    checks.factors(factors, activations)
    checks.accumulator("out", out, activations, (p, d))
    data = (activations, output_grads, factors)
    launch_in_place("linear_clipped_sum", data, (*data, out), [out])
