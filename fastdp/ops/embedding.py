"""Ops for embeddings: int64 `ids [B,T]` and output gradients `[B,T,d]`.

Tokens equal to `padding_idx` add nothing; -1 means that there is no such token.
"""

import torch
from torch import Tensor

from fastdp.ops import checks, formulas
from fastdp.ops.checks import zeros
from fastdp.ops.library import launch, launch_in_place, operator
from fastdp.ops.linear import check_rows


def _check(ids: Tensor, output_grads: Tensor, padding_idx: int, vocabulary: int | None) -> None:
    checks.dense("output_grads", output_grads, output_grads)
    checks.dense("ids", ids, output_grads, (torch.int64,))
    checks.axes("output_grads", output_grads, "B", "T", "d")
    checks.shape("ids", ids, output_grads.shape[:2])
    if padding_idx < -1:
        raise ValueError(f"padding_idx must be a row of the table or -1, not {padding_idx}")
    if vocabulary is None:
        return
    if vocabulary < 1:
        raise ValueError(f"vocabulary must be at least 1, not {vocabulary}")
    if not checks.has_data(ids):
        return
    in_range = ((ids >= 0) & (ids < vocabulary)).all()
    message = f"ids must lie between 0 and {vocabulary - 1}"
    if not ids.is_cpu:
        torch._assert_async(in_range, message)
    elif not in_range:
        raise ValueError(message)


@operator(formulas.embedding_norms)
def embedding_norms(ids: Tensor, output_grads: Tensor, padding_idx: int = -1) -> Tensor:
    """Squared norms ‖gᵢ‖² `[B]`. The cost follows the tokens seen, not the vocabulary."""
    _check(ids, output_grads, padding_idx, None)
    args = (ids, output_grads, padding_idx)
    return launch("embedding_norms", args[:2], args, lambda: zeros(output_grads, ids.shape[0]))


@operator(formulas.embedding_clipped_sum)
def embedding_clipped_sum(
    ids: Tensor, output_grads: Tensor, factors: Tensor, vocabulary: int, padding_idx: int = -1
) -> Tensor:
    """Σ cᵢgᵢ `[vocabulary, d]`. A sample whose factor is zero adds exactly zero."""
    _check(ids, output_grads, padding_idx, vocabulary)
    checks.factors(factors, output_grads)
    args = (ids, output_grads, vocabulary, padding_idx, factors, None)
    shape = (vocabulary, output_grads.shape[2])
    return launch("embedding_clipped_sum", args[:2], args, lambda: zeros(output_grads, *shape))


@operator(mutates=["out"])
def embedding_clip_accumulate_(
    out: Tensor, ids: Tensor, output_grads: Tensor, factors: Tensor, padding_idx: int = -1
) -> None:
    """`out += embedding_clipped_sum(...)`, touching only the rows of the tokens seen."""
    checks.axes("out", out, "vocabulary", "d")
    vocabulary = out.shape[0]
    _check(ids, output_grads, padding_idx, vocabulary)
    checks.factors(factors, output_grads)
    checks.accumulator("out", out, output_grads, (vocabulary, output_grads.shape[2]))
    args = (ids, output_grads, vocabulary, padding_idx, factors, out)
    launch_in_place("embedding_clipped_sum", args[:2], args, [out])


@operator(formulas.tied_cross_terms)
def tied_cross_terms(
    ids: Tensor,
    output_grads: Tensor,
    linear_activations: Tensor,
    linear_output_grads: Tensor,
    padding_idx: int = -1,
) -> Tensor:
    """2⟨gᵢ of an embedding, gᵢ of a linear layer⟩ `[B]`, for two layers with one weight."""
    samples, vocabulary, d = check_rows(linear_activations, linear_output_grads)
    _check(ids, output_grads, padding_idx, vocabulary)
    checks.dense(
        "output_grads", output_grads, linear_activations, checks.mixable(linear_activations)
    )
    checks.shape("output_grads", output_grads, (samples, ids.shape[1], d))
    data = (output_grads, linear_activations, linear_output_grads)
    args = (ids, output_grads, padding_idx, *data[1:])
    return launch("tied_cross_terms", data, args, lambda: zeros(output_grads, samples))
