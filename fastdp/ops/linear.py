"""Ops for linear layers: activations `[B,T,d]`, output gradients `[B,T,p]`, gᵢ = GᵢᵀAᵢ."""

import functools
from collections.abc import Sequence

from torch import Tensor

from fastdp.kernels import numerics
from fastdp.ops import checks, formed, formulas
from fastdp.ops.checks import zeros
from fastdp.ops.library import launch, launch_in_place, operator


def check_shapes(a: Sequence[int], g: Sequence[int]) -> tuple[int, int, int]:
    """Checks the shapes of a layer's activations and output gradients, and returns B, p and d."""
    if len(a) != 3:
        raise ValueError(f"activations must have shape [B, T, d], not {list(a)}")
    if len(g) != 3:
        raise ValueError(f"output_grads must have shape [B, T, p], not {list(g)}")
    if a[0] != g[0] or a[1] != g[1]:
        raise ValueError(f"output_grads must have shape {[a[0], a[1], g[2]]}, not {list(g)}")
    return a[0], g[2], a[2]


def check_rows(activations: Tensor, output_grads: Tensor) -> tuple[int, int, int]:
    """Checks a linear layer's activations and output gradients, and returns B, p and d."""
    checks.dense("activations", activations, activations)
    checks.dense("output_grads", output_grads, activations, (activations.dtype,))
    return check_shapes(activations.shape, output_grads.shape)


def marked_ghost_norms(a: Tensor, g: Tensor) -> Tensor:
    """The squared norms `[B]`, as `numerics.marked` returns them. This is internal."""
    samples, _, _ = check_rows(a, g)
    return launch("linear_ghost_norms", (a, g), (a, g), lambda: zeros(a, samples))


def marked_stream_norms(a: Tensor, g: Tensor, mask: Tensor | None) -> Tensor:
    """The same by the stream route."""
    samples, p, d = check_rows(a, g)
    if mask is not None:
        checks.dense("mask", mask, a)
        checks.shape("mask", mask, (p, d))
        mask = mask.to(checks.wide(a.dtype))
    return launch("linear_stream_norms", (a, g), (a, g, mask), lambda: zeros(a, samples))


def sample_grads_alone(a: Tensor, g: Tensor) -> Tensor:
    """`linear_sample_grads` without the norms, for a caller that takes many layers' at once."""
    samples, p, d = check_rows(a, g)
    if a.itemsize == 2:
        a, g = a.float(), g.float()
    return launch("linear_kept_grads", (a, g), (a, g), lambda: zeros(a, samples, p, d))


@operator(formulas.linear_ghost_norms)
def linear_ghost_norms(activations: Tensor, output_grads: Tensor) -> Tensor:
    """Computes each sample's squared gradient norm as ‖gᵢ‖² = ⟨AᵢAᵢᵀ, GᵢGᵢᵀ⟩, without forming gᵢ.

    Takes activations A `[B,T,d]` and output gradients G `[B,T,p]`, and returns `[B]`. Only a sample
    whose rows cancel has gᵢ formed, and gets a margin for the rounding in a clipped sum. The cost
    is about T²(d + p) for each sample, so it suits short sequences.

    Example:
        >>> import torch
        >>> from fastdp import ops
        >>> a, g = torch.tensor([[[3.0, 4.0]], [[1.0, 0.0]]]), torch.ones(2, 1, 1)
        >>> ops.linear_ghost_norms(a, g).round(decimals=2).tolist()
        [25.0, 1.0]
    """
    marked = marked_ghost_norms(activations, output_grads)
    form = functools.partial(formed.linear_formed, activations, output_grads, None)
    return formed.upper_bounds(marked, form, [activations.shape[1]])


@operator(formulas.linear_stream_norms)
def linear_stream_norms(
    activations: Tensor, output_grads: Tensor, mask: Tensor | None = None
) -> Tensor:
    """Computes ‖mask ⊙ GᵢᵀAᵢ‖² for each sample, forming the gradients a part at a time.

    Takes activations A `[B,T,d]`, output gradients G `[B,T,p]` and an optional `mask [p,d]` of any
    floating dtype, and returns `[B]`. A sample whose rows cancel gets a margin for the rounding in
    a clipped sum. The cost is about T·d·p for each sample, so it suits long sequences.

    Example:
        >>> import torch
        >>> from fastdp import ops
        >>> a, g = torch.tensor([[[3.0, 4.0]], [[1.0, 0.0]]]), torch.ones(2, 1, 1)
        >>> mask = torch.tensor([[1.0, 0.0]])
        >>> ops.linear_stream_norms(a, g, mask).round(decimals=2).tolist()
        [9.0, 1.0]
    """
    marked = marked_stream_norms(activations, output_grads, mask)
    form = functools.partial(formed.linear_formed, activations, output_grads, mask)
    # A mask can leave little of even a single row.
    rows = max(activations.shape[1], 2)
    return formed.upper_bounds(marked, form, [rows], numerics.STREAM_SLACK)


@operator(formulas.linear_sample_grads)
def linear_sample_grads(activations: Tensor, output_grads: Tensor) -> tuple[Tensor, Tensor]:
    """Computes each sample's gradient gᵢ = GᵢᵀAᵢ, and its squared norm.

    Takes activations A `[B,T,d]` and output gradients G `[B,T,p]`. Returns the gradients `[B,p,d]`
    and the squared norms `[B]`. The norms are taken of the returned values, so they need no margin,
    even if TF32 has rounded the gradients.

    Example:
        >>> import torch
        >>> from fastdp import ops
        >>> a, g = torch.tensor([[[3.0, 4.0]], [[1.0, 0.0]]]), torch.ones(2, 1, 1)
        >>> grads, squares = ops.linear_sample_grads(a, g)
        >>> grads.tolist(), squares.tolist()
        ([[[3.0, 4.0]], [[1.0, 0.0]]], [25.0, 1.0])
    """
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
    """Computes the clipped sum Σ cᵢGᵢᵀAᵢ, without holding per-sample gradients.

    Takes activations A `[B,T,d]`, output gradients G `[B,T,p]` and `factors [B]`, and returns
    `[p,d]`. A sample whose factor is zero adds exactly zero, even if it holds NaN.

    Example:
        >>> import torch
        >>> from fastdp import ops
        >>> a, g = torch.tensor([[[3.0, 4.0]], [[torch.nan, 0.0]]]), torch.ones(2, 1, 1)
        >>> ops.linear_clipped_sum(a, g, torch.tensor([0.5, 0.0])).tolist()
        [[1.5, 2.0]]
    """
    _, p, d = check_rows(activations, output_grads)
    checks.factors(factors, activations)
    data = (activations, output_grads, factors)
    return launch("linear_clipped_sum", data, (*data, None), lambda: zeros(activations, p, d))


@operator(mutates=["out"])
def linear_clip_accumulate_(
    out: Tensor, activations: Tensor, output_grads: Tensor, factors: Tensor
) -> None:
    """Adds the clipped sum Σ cᵢGᵢᵀAᵢ to `out [p,d]` in place.

    The other arguments and the guarantee are those of `linear_clipped_sum`.

    Example:
        >>> import torch
        >>> from fastdp import ops
        >>> out, a, g = torch.ones(1, 2), torch.tensor([[[3.0, 4.0]]]), torch.ones(1, 1, 1)
        >>> ops.linear_clip_accumulate_(out, a, g, torch.tensor([0.5]))
        >>> out.tolist()
        [[2.5, 3.0]]
    """
    _, p, d = check_rows(activations, output_grads)
    checks.factors(factors, activations)
    checks.accumulator("out", out, activations, (p, d))
    data = (activations, output_grads, factors)
    launch_in_place("linear_clipped_sum", data, (*data, out), [out])
