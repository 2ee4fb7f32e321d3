"""Embeddings: int64 `ids [B,T]` and output gradients `g [B,T,d]`.

Row v of gᵢ is the sum of the Gᵢ[t] with ids[i,t] = v. Tokens equal to `padding_idx` add nothing,
whatever their gradient holds; -1 means that there is no such token.
"""

import torch
from torch import Tensor

from fastdp.kernels import numerics
from fastdp.kernels.pages import with_huge_pages
from fastdp.kernels.reference.factors import scaled
from fastdp.kernels.reference.kept import row_squares
from fastdp.kernels.reference.linear import inner_products, sample_chunks
from fastdp.kernels.reference.precision import widen


def _without_padding(ids: Tensor, g: Tensor, padding_idx: int) -> Tensor:
    return g if padding_idx < 0 else torch.where((ids != padding_idx)[..., None], g, 0)


def embedding_norms(ids: Tensor, g: Tensor, padding_idx: int) -> Tensor:
    """‖gᵢ‖², with each token's base margin: `[B]`. The cost follows T, not the vocabulary."""
    samples, rows, d = g.shape
    g = widen(_without_padding(ids, g, padding_idx)).reshape(samples * rows, d)
    # Equal tokens of a sample share a slot: the first place of that token in sorted order.
    ids = ids.contiguous()
    slots = torch.searchsorted(ids.sort(1).values, ids)
    slots = (slots + torch.arange(samples, device=ids.device)[:, None] * rows).flatten()
    merged = g.new_zeros(g.shape).index_add_(0, slots, g)
    s = g.new_zeros(len(g)).index_add_(0, slots, row_squares(g).sqrt())
    return numerics.with_base_margin(row_squares(merged), s * s).view(samples, rows).sum(1)


def embedding_clipped_sum(
    ids: Tensor, g: Tensor, vocabulary: int, padding_idx: int, factors: Tensor, out: Tensor | None
) -> Tensor:
    """Σ cᵢgᵢ `[vocabulary, d]`, added to `out` (any strides) or else new and contiguous."""
    rows = scaled(_without_padding(ids, g, padding_idx), factors).flatten(0, 1)
    if out is None:
        out = with_huge_pages(rows.new_empty(vocabulary, g.shape[2])).zero_()
    return out.index_add_(0, ids.flatten(), rows)


def tied_cross_terms(
    ids: Tensor, g: Tensor, padding_idx: int, out_a: Tensor, out_g: Tensor
) -> Tensor:
    """Twice the inner product of an embedding's gᵢ and a linear layer's, without a margin: `[B]`.

    It is 2 Σₜₛ out_g[t, idₛ]·⟨out_a[t], g[s]⟩, for `out_a [B,T',d]` and `out_g [B,T',vocabulary]`.
    """
    g = _without_padding(ids, g, padding_idx)
    out_rows, parts = out_g.shape[1], []
    for i in sample_chunks(g, g.shape[1] * out_rows):
        picked = out_g[i].gather(2, ids[i, None].expand(-1, out_rows, -1))
        parts.append(2 * (picked * inner_products(out_a[i], g[i])).sum((1, 2)))
    return torch.cat(parts)


def tied_kept_terms(ids: Tensor, g: Tensor, grads: Tensor) -> tuple[Tensor, Tensor]:
    """⟨grads[i, idₛ], Gₛ⟩ and ‖Gₛ‖, each `[B,T]`, for a tied layer's `grads [B,vocabulary,d]`."""
    looked_up, g = grads.gather(1, ids[..., None].expand_as(g)), widen(g)
    return (looked_up * g).sum(2), row_squares(g).sqrt()
