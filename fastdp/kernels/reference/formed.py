"""Forms the gradients of the samples whose factor is not zero, a few at a time.

Without `out`, each kernel returns their squared norms, and zero for the other samples. With `out`,
it adds Σ cᵢgᵢ to that. Either way it forms the very same values, however much the rows cancel.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from fastdp.kernels.geometry import ConvGeometry
from fastdp.kernels.reference import conv, linear
from fastdp.kernels.reference.factors import scaled
from fastdp.kernels.reference.kept import row_squares

# On a CPU, samples go together up to this many multiplications, which take as long as the calls.
_WORK = 1 << 21


def _formed(
    form: Callable[[slice], Tensor], elements: int, rows: int, factors: Tensor, out: Tensor | None
) -> Tensor:
    """`form` returns some samples' gradients, each with that many `elements` and `rows` to sum."""
    if factors.is_cpu:
        # The chunks are fixed, so that a sample's rounding does not depend on who else is listed.
        size = max(_WORK // max(elements * rows, 1), 1)
        firsts = (factors.nonzero()[:, 0] // size).unique().tolist()
        chunks = [slice(first * size, (first + 1) * size) for first in firsts]
    else:
        # To list the samples would make the host wait, so all are formed.
        chunks = list(linear.sample_chunks(factors, elements))
    squares = torch.zeros_like(factors)
    for samples in chunks:
        grads = form(samples)
        if out is None:
            squares[samples] = row_squares(grads.flatten(1))
        else:
            out += scaled(grads, factors[samples]).sum(0).view(out.shape)
    return torch.where(factors != 0, squares, 0) if out is None else out


def linear_formed(
    a: Tensor, g: Tensor, mask: Tensor | None, factors: Tensor, out: Tensor | None
) -> Tensor:
    """For mask ⊙ GᵢᵀAᵢ."""

    def form(samples: slice) -> Tensor:
        grads = linear.product(g[samples].mT, a[samples])
        return grads if mask is None else grads.mul_(mask)

    return _formed(form, a.shape[2] * g.shape[2], a.shape[1], factors, out)


def conv_formed(
    x: Tensor, g: Tensor, geometry: ConvGeometry, factors: Tensor, out: Tensor | None
) -> Tensor:
    """For a convolution. `out` has the weight's shape."""

    def form(samples: slice) -> Tensor:
        rows = conv.pixels(g[samples], geometry.groups)
        return linear.product(rows.mT, conv.patches(x[samples], geometry))

    weights = math.prod(geometry.weight_shape(x.shape[1], g.shape[1]))
    patches = x.shape[1] * geometry.taps * math.prod(g.shape[2:])
    return _formed(form, max(weights, patches), math.prod(g.shape[2:]), factors, out)


def segment_formed(
    a: Tensor,
    g: Tensor,
    order: Tensor,
    bounds: Tensor,
    each: int,
    factors: Tensor,
    out: Tensor | None,
) -> Tensor:
    """For segments, which have the factor of their first index. Segment s adds to `out[s // each]`.

    Like the other kernels in `segments`, it reads `bounds` on the host.
    """
    starts, ends = bounds[:-1], bounds[1:]
    own = torch.where(starts < ends, factors[order[starts.clamp(max=len(order) - 1)]], 0)
    squares, edges = torch.zeros_like(own), bounds.tolist()
    for s in own.nonzero()[:, 0].tolist():
        rows = order[edges[s] : edges[s + 1]]
        grad = linear.product(g[rows].flatten(0, 1).T[None], a[rows].flatten(0, 1)[None])[0]
        if out is None:
            squares[s] = row_squares(grad.view(1, -1))[0]
        else:
            out[s // each] += own[s] * grad
    return squares if out is None else out
