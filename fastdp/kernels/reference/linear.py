"""Linear layers: activations `a [B,T,d]`, output gradients `g [B,T,p]`, and gᵢ = GᵢᵀAᵢ."""

import torch
from torch import Tensor

from fastdp.kernels import numerics
from fastdp.kernels.reference.factors import scale_smaller
from fastdp.kernels.reference.kept import row_squares
from fastdp.kernels.reference.precision import widen

# Grams and streamed gradients are built for a few samples at a time, to bound temporary memory.
_CHUNK_ELEMENTS = 1 << 22


def sample_chunks(samples: int, elements_each: int) -> list[slice]:
    step = max(1, _CHUNK_ELEMENTS // elements_each)
    return [slice(start, start + step) for start in range(0, samples, step)]


def inner_products(left: Tensor, right: Tensor) -> Tensor:
    """Of every row of `left` with every row of `right`, summed in runs to limit the error."""
    runs = (widen(rows).split(numerics.GRAM_RUN, -1) for rows in (left, right))
    first, *rest = (a @ b.mT for a, b in zip(*runs, strict=True))
    return sum(rest, first)


def gram(rows: Tensor) -> Tensor:
    rows = widen(rows)
    return inner_products(rows, rows)


def norms_from_grams(a_gram: Tensor, g_gram: Tensor, d: int, p: int) -> Tensor:
    """⟨AAᵀ, GGᵀ⟩ with its margin, from Grams `[..., T, T]`."""
    s = numerics.magnitude(a_gram.diagonal(0, -2, -1), g_gram.diagonal(0, -2, -1), d, p)
    return numerics.with_ghost_margin((a_gram * g_gram).sum((-2, -1)), s, a_gram.shape[-1], d, p)


def linear_ghost_norms(a: Tensor, g: Tensor) -> Tensor:
    """‖gᵢ‖² = ⟨AᵢAᵢᵀ, GᵢGᵢᵀ⟩, with the ghost margin: `[B]`."""
    (samples, rows, d), p = a.shape, g.shape[2]
    chunks = sample_chunks(samples, rows * rows)
    return torch.cat([norms_from_grams(gram(a[i]), gram(g[i]), d, p) for i in chunks])


def linear_stream_norms(a: Tensor, g: Tensor, mask: Tensor | None) -> Tensor:
    """‖mask ⊙ gᵢ‖² for a `mask [p,d]`, with the base margin, keeping no gᵢ: `[B]`."""
    (samples, _, d), p = a.shape, g.shape[2]
    parts = []
    for i in sample_chunks(samples, p * d):
        grads = widen(g[i]).mT @ widen(a[i])
        parts.append(row_squares((grads if mask is None else grads.mul_(mask)).flatten(1)))
    s = numerics.magnitude(row_squares(a), row_squares(g), d, p)
    if mask is not None:
        s = s * mask.abs().max()
    return numerics.with_base_margin(torch.cat(parts), s * s)


def linear_sample_grads(a: Tensor, g: Tensor) -> tuple[Tensor, Tensor]:
    """Every gᵢ, contiguous `[B,p,d]`, and the squared norms of exactly those values `[B]`."""
    grads = widen(g).mT @ widen(a)
    return grads, row_squares(grads.flatten(1))


def linear_clipped_sum(a: Tensor, g: Tensor, factors: Tensor, out: Tensor | None) -> Tensor:
    """Σ cᵢGᵢᵀAᵢ `[p,d]`, added to `out` (any strides) or else as a new contiguous tensor.

    A sample whose factor is zero adds exactly zero, whatever it holds.
    """
    a, g = scale_smaller(a, g, factors)
    a, g = a.flatten(0, 1), g.flatten(0, 1)
    return g.T @ a if out is None else out.addmm_(g.T, a)
