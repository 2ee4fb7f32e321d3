"""Ops for embeddings: int64 `ids [B,T]` and output gradients `[B,T,d]`.

Tokens equal to `padding_idx` add nothing; -1 means that there is no such token.
"""

import torch
from torch import Tensor

from fastdp._torch_compat.tensors import assert_async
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
        assert_async(in_range, message)
    elif not in_range:
        raise ValueError(message)


def embedding_rows(ids: Tensor, g: Tensor, padding_idx: int) -> Tensor:
    """Each gᵢ's rows `[B,T,d]`, at their tokens' first places among zeros. This is internal."""
    _check(ids, g, padding_idx, None)
    return launch("embedding_rows", (ids, g), (ids, g, padding_idx), lambda: zeros(g, *g.shape))


@operator(formulas.embedding_norms)
def embedding_norms(ids: Tensor, output_grads: Tensor, padding_idx: int = -1) -> Tensor:
    """Computes each sample's squared gradient norm ‖gᵢ‖² for an embedding table.

    Row v of gᵢ is the sum of the output gradients of sample i's tokens that equal v. Takes int64
    `ids [B,T]` and output gradients `[B,T,d]`, and returns `[B]`, with a margin for rounding.
    Tokens equal to `padding_idx` add nothing; -1 means that there is no such token. The cost does
    not depend on the size of the vocabulary.

    Example:
        >>> import torch
        >>> from fastdp import ops
        >>> ids = torch.tensor([[0, 1], [1, 1]])
        >>> ops.embedding_norms(ids, torch.ones(2, 2, 1)).round(decimals=2).tolist()
        [2.0, 4.0]
    """
    _check(ids, output_grads, padding_idx, None)
    args = (ids, output_grads, padding_idx)
    return launch("embedding_norms", args[:2], args, lambda: zeros(output_grads, ids.shape[0]))


@operator(formulas.embedding_clipped_sum)
def embedding_clipped_sum(
    ids: Tensor, output_grads: Tensor, factors: Tensor, vocabulary: int, padding_idx: int = -1
) -> Tensor:
    """Computes the clipped sum Σ cᵢgᵢ of an embedding table, as a dense `[vocabulary, d]`.

    Takes `factors [B]`; the other arguments are those of `embedding_norms`. A sample whose factor
    is zero adds exactly zero.

    Raises:
        ValueError: If an id is outside `range(vocabulary)`. On a GPU this is a device-side
            assertion instead, so that the host need not wait.

    Example:
        >>> import torch
        >>> from fastdp import ops
        >>> ids, g = torch.tensor([[0, 1], [1, 1]]), torch.ones(2, 2, 1)
        >>> ops.embedding_clipped_sum(ids, g, torch.tensor([1.0, 0.5]), vocabulary=3).tolist()
        [[1.0], [2.0], [0.0]]
    """
    _check(ids, output_grads, padding_idx, vocabulary)
    checks.factors(factors, output_grads)
    args = (ids, output_grads, vocabulary, padding_idx, factors, None)
    shape = (vocabulary, output_grads.shape[2])
    return launch("embedding_clipped_sum", args[:2], args, lambda: zeros(output_grads, *shape))


@operator(mutates=["out"])
def embedding_clip_accumulate_(
    out: Tensor, ids: Tensor, output_grads: Tensor, factors: Tensor, padding_idx: int = -1
) -> None:
    """Adds an embedding table's clipped sum Σ cᵢgᵢ to `out [vocabulary, d]` in place.

    It touches only the rows that `ids` names. The other arguments, the guarantee and the errors are
    those of `embedding_clipped_sum`.

    Example:
        >>> import torch
        >>> from fastdp import ops
        >>> out, ids, g = torch.ones(3, 1), torch.tensor([[0, 1], [1, 1]]), torch.ones(2, 2, 1)
        >>> ops.embedding_clip_accumulate_(out, ids, g, torch.tensor([1.0, 0.5]))
        >>> out.tolist()
        [[2.0], [3.0], [1.0]]
    """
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
    """Computes 2⟨eᵢ, hᵢ⟩ for a weight that an embedding and a linear layer share.

    eᵢ and hᵢ are sample i's gradients from the embedding and from the linear layer. The shared
    weight's squared norm is ‖eᵢ‖² + ‖hᵢ‖² plus this term, which may be negative and has no margin.

    `ids [B,T]`, `output_grads [B,T,d]` and `padding_idx` are the embedding's. The linear layer has
    activations `[B,T',d]` and output gradients `[B,T',vocabulary]`. One layer may be in fp32 and
    the other in 16 bits, as under autocast. Returns `[B]`.

    Raises:
        ValueError: If an id is outside the vocabulary, as in `embedding_clipped_sum`.

    Example:
        >>> import torch
        >>> from fastdp import ops
        >>> ids, g = torch.tensor([[1]]), torch.tensor([[[2.0]]])  # eᵢ = [[0], [2]]
        >>> a, logit_grads = torch.ones(1, 1, 1), torch.tensor([[[5.0, 3.0]]])  # hᵢ = [[5], [3]]
        >>> ops.tied_cross_terms(ids, g, a, logit_grads).tolist()
        [12.0]
    """
    samples, vocabulary, d = check_rows(linear_activations, linear_output_grads)
    _check(ids, output_grads, padding_idx, vocabulary)
    checks.dense(
        "output_grads", output_grads, linear_activations, checks.mixable(linear_activations)
    )
    checks.shape("output_grads", output_grads, (samples, ids.shape[1], d))
    data = (output_grads, linear_activations, linear_output_grads)
    args = (ids, output_grads, padding_idx, *data[1:])
    return launch("tied_cross_terms", data, args, lambda: zeros(output_grads, samples))
