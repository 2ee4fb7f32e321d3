"""Linear layers whose rows have owners: `a [n,T,d]` and `g [n,T,p]`, cut into S segments.

Segment s has the T rows of each index in `order[bounds[s] : bounds[s + 1]]`, and gₛ = GₛᵀAₛ.
These read `bounds` on the host, which the Triton kernels need not.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from fastdp.kernels.buckets import buckets, padded
from fastdp.kernels.numerics import wide
from fastdp.kernels.reference import linear
from fastdp.kernels.reference.factors import scale_smaller


def _in_buckets(
    a: Tensor, g: Tensor, order: Tensor, bounds: Tensor, lengths: list[int]
) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """The numbers of some segments, and their A and G as a batch."""
    for bucket in buckets(lengths):
        numbers = torch.tensor(bucket, device="cpu").to(a.device)
        own_a, own_g = (padded(x, order, bounds, numbers, lengths[bucket[0]]) for x in (a, g))
        yield numbers, own_a.flatten(1, 2), own_g.flatten(1, 2)


def segment_norms(a: Tensor, g: Tensor, order: Tensor, bounds: Tensor, ghost_rows: int) -> Tensor:
    """‖gₛ‖² `[S]`: a ghost norm for up to `ghost_rows` rows, else a stream norm. Both mark."""
    lengths, longest = bounds.diff().tolist(), ghost_rows // a.shape[1]
    norms = a.new_zeros(len(lengths), dtype=wide(a.dtype))
    short = [length * (length <= longest) for length in lengths]
    for numbers, own_a, own_g in _in_buckets(a, g, order, bounds, short):
        norms[numbers] = linear.linear_ghost_norms(own_a, own_g)
    long = [length * (length > longest) for length in lengths]
    for numbers, own_a, own_g in _in_buckets(a, g, order, bounds, long):
        norms[numbers] = linear.linear_stream_norms(own_a, own_g, None)
    return norms


def segment_products(
    a: Tensor, g: Tensor, order: Tensor, bounds: Tensor, factors: Tensor | None
) -> Tensor:
    """Every gₛ `[S,p,d]`, with the rows of each index times its entry of `factors [n]`.

    Rows whose factor is zero add exactly zero, whatever they hold.
    """
    lengths = bounds.diff().tolist()
    products = a.new_zeros(len(lengths), g.shape[2], a.shape[2], dtype=wide(a.dtype))
    if factors is not None:
        a, g = scale_smaller(a, g, factors)
    for numbers, own_a, own_g in _in_buckets(a, g, order, bounds, lengths):
        products[numbers] = linear.product(own_g.mT, own_a)
    return products
