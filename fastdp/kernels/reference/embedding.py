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
from fastdp.kernels.reference.linear import product, sample_chunks
from fastdp.kernels.reference.precision import widen


def _without_padding(ids: Tensor, g: Tensor, padding_idx: int) -> Tensor:
    return g if padding_idx < 0 else torch.where((ids != padding_idx)[..., None], g, 0)


def _first_places(ids: Tensor) -> Tensor:
    """Where each token first comes in its sample, `[B,T]`."""
    tokens, places = ids.contiguous().sort(stable=True)
    return places.gather(1, torch.searchsorted(tokens, ids.contiguous()))


def _merged(ids: Tensor, rows: Tensor) -> Tensor:
    """Adds up the `rows [B,T,...]` of a sample's equal tokens, at the first of their places."""
    samples, length = ids.shape
    firsts = _first_places(ids) + torch.arange(samples, device=ids.device)[:, None] * length
    flat = rows.flatten(0, 1)
    return flat.new_zeros(flat.shape).index_add_(0, firsts.flatten(), flat).view(rows.shape)


def embedding_rows(ids: Tensor, g: Tensor, padding_idx: int) -> Tensor:
    """The rows of gᵢ, `[B,T,d]`: each at the first place of its token, and zeros elsewhere."""
    return _merged(ids, widen(_without_padding(ids, g, padding_idx)))


def embedding_norms(ids: Tensor, g: Tensor, padding_idx: int) -> Tensor:
    """‖gᵢ‖², with each token's base margin: `[B]`. The cost follows T, not the vocabulary."""
    g = widen(_without_padding(ids, g, padding_idx))
    s = _merged(ids, row_squares(g).sqrt())
    return numerics.with_base_margin(row_squares(_merged(ids, g)), s * s).sum(1)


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
    for i in sample_chunks(g, g.shape[1] * max(out_rows, g.shape[2])):
        picked = out_g[i].gather(2, ids[i, None].expand(-1, out_rows, -1))
        # The linear layer's rows are added up first, since they may cancel.
        parts.append(2 * product(picked.mT, out_a[i]).mul_(g[i]).sum((1, 2)))
    return torch.cat(parts)


def tied_add_lookups(ids: Tensor, g: Tensor, out: Tensor) -> Tensor:
    """out[i, id] += Σ rows of that token, for `out [B,vocabulary,d]`. Each sum is rounded once."""
    # Equal tokens write equal values.
    totals = embedding_rows(ids, g, -1).gather(1, _first_places(ids)[..., None].expand_as(g))
    index = ids.long()[..., None].expand_as(g)
    return out.scatter_(1, index, (out.gather(1, index) + totals).to(out.dtype))
