"""Linear layers: activations `a [B,T,d]`, output gradients `g [B,T,p]`, and gᵢ = GᵢᵀAᵢ."""

import torch
from torch import Tensor

from fastdp.kernels import alignment, numerics, tensor_cores
from fastdp.kernels.reference.factors import scale_smaller
from fastdp.kernels.reference.kept import row_squares
from fastdp.kernels.reference.precision import widen

# Grams and streamed gradients are built for a few samples at a time, to bound temporary memory.
# It takes many more elements to keep a GPU busy.
_CPU_CHUNK_ELEMENTS, _ACCELERATOR_CHUNK_ELEMENTS = 1 << 22, 1 << 26


def sample_chunks(batch: Tensor, elements_each: int) -> list[slice]:
    limit = _CPU_CHUNK_ELEMENTS if batch.is_cpu else _ACCELERATOR_CHUNK_ELEMENTS
    step = max(1, limit // elements_each)
    return [slice(start, start + step) for start in range(0, len(batch), step)]


def product(left: Tensor, right: Tensor) -> Tensor:
    """`left @ right` in the wide dtype, with no operand rounded."""
    if tensor_cores.takes(left) or tensor_cores.takes(right):
        return tensor_cores.product(left, right)
    return widen(left) @ widen(right)


def inner_products(left: Tensor, right: Tensor) -> Tensor:
    """Computes `left @ right.mT`, adding `GRAM_RUN` columns at a time to limit the rounding."""
    pairs = zip(left.split(numerics.GRAM_RUN, -1), right.split(numerics.GRAM_RUN, -1), strict=True)
    first, *rest = (product(a, b.mT) for a, b in pairs)
    return sum(rest, first)


def gram(rows: Tensor) -> Tensor:
    rows = rows if tensor_cores.takes(rows) else widen(rows)
    return inner_products(rows, rows)


def norms_from_grams(a_gram: Tensor, g_gram: Tensor, d: int, p: int) -> Tensor:
    """⟨AAᵀ, GGᵀ⟩ `[B]`, marked, from Grams `[B,T,T]` or `[B,groups,T,T]`."""
    diagonal = numerics.diagonal(a_gram.diagonal(0, -2, -1), g_gram.diagonal(0, -2, -1), d, p)
    squares = (a_gram * g_gram).flatten(1).sum(1)
    return numerics.marked(squares, diagonal.view(len(squares), -1).sum(1))


def linear_ghost_norms(a: Tensor, g: Tensor) -> Tensor:
    """‖gᵢ‖² = ⟨AᵢAᵢᵀ, GᵢGᵢᵀ⟩ `[B]`, as `numerics.marked` returns it."""
    (_, rows, d), p = a.shape, g.shape[2]
    chunks = sample_chunks(a, rows * rows)
    return torch.cat([norms_from_grams(gram(a[i]), gram(g[i]), d, p) for i in chunks])


def linear_stream_norms(a: Tensor, g: Tensor, mask: Tensor | None) -> Tensor:
    """‖mask ⊙ gᵢ‖² `[B]` for a `mask [p,d]`, marked, keeping no gᵢ."""
    d, p = a.shape[2], g.shape[2]
    parts = []
    for i in sample_chunks(a, p * d):
        grads = product(g[i].mT, a[i])
        parts.append(row_squares((grads if mask is None else grads.mul_(mask)).flatten(1)))
    diagonal = numerics.diagonal(row_squares(a), row_squares(g), d, p) / numerics.STREAM_SLACK
    if mask is not None:
        diagonal = diagonal * mask.abs().max().square()
    return numerics.marked(torch.cat(parts), diagonal)


def linear_sample_grads(a: Tensor, g: Tensor) -> tuple[Tensor, Tensor]:
    """Every gᵢ, contiguous `[B,p,d]`, and the squared norms of exactly those values `[B]`."""
    grads = product(g.mT, a)
    return grads, row_squares(grads.flatten(1))


def _for_cublas(rows: Tensor) -> Tensor:
    """Returns `rows` in a layout that cuBLAS is fast on: one axis contiguous and aligned.

    The result may have extra columns of padding.
    """
    if rows.shape[1] > 1 and rows.shape[1] % 8 == 0 and alignment.is_aligned(rows.mT):
        return rows
    return alignment.with_padding(alignment.aligned(rows))


def linear_kept_grads(a: Tensor, g: Tensor) -> Tensor:
    """Every gᵢ `[B,p,d]`, with any strides, rounded to bf16 if the inputs have 16 bits.

    That rounding cannot break the bound, since the norm is later taken of the stored values.
    """
    if a.itemsize > 2:
        return torch.bmm(g.mT, a)
    d, p = a.shape[2], g.shape[2]
    a, g = _for_cublas(a), _for_cublas(g)
    if a.dtype != torch.float16:
        return torch.bmm(g.mT, a)[:, :p, :d]
    grads = a.new_empty((len(a), p, d), dtype=numerics.kept_dtype(a.dtype))
    for i in sample_chunks(a, p * d):
        grads[i] = product(g[i].mT, a[i])[:, :p, :d]
    return grads


def summed_products(a: Tensor, g: Tensor, factors: Tensor) -> Tensor:
    """Σ cᵢGᵢᵀAᵢ in each group, `[groups,p,d]`, for `a [B,groups,T,d]` and `g [B,groups,T,p]`."""
    on_cores, total = tensor_cores.takes(a), None
    run = numerics.TENSOR_CORE_SUM_RUN
    step = max(1, run // a.shape[2])
    for i in (slice(start, start + step) for start in range(0, len(a), step)):
        operands = scale_smaller(a[i], g[i], factors[i], widened=not on_cores)
        runs = (x.transpose(0, 1).flatten(1, 2).split(run, 1) for x in operands)
        for own_a, own_g in zip(*runs, strict=True):
            # Two bf16 parts hold c·X to 17 bits. One would break the bound where rows cancel.
            term = tensor_cores.product(own_g.mT, own_a, 2) if on_cores else own_g.mT @ own_a
            total = term if total is None else total.add_(term)
    assert total is not None
    return total


def linear_clipped_sum(a: Tensor, g: Tensor, factors: Tensor, out: Tensor | None) -> Tensor:
    """Σ cᵢGᵢᵀAᵢ `[p,d]`, added to `out` (any strides) or else as a new contiguous tensor.

    A sample whose factor is zero adds exactly zero, whatever it holds.
    """
    if tensor_cores.takes(a):
        d, p = a.shape[2], g.shape[2]
        a, g = (alignment.with_padding(alignment.aligned(x))[:, None] for x in (a, g))
        total = summed_products(a, g, factors)[0, :p, :d]
        return total.contiguous() if out is None else out.add_(total)
    a, g = scale_smaller(a, g, factors)
    a, g = a.flatten(0, 1), g.flatten(0, 1)
    return g.T @ a if out is None else out.addmm_(g.T, a)
