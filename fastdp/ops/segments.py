"""Internal ops for linear layers whose rows have owners, as users, packed records or experts do.

They take activations `[n,T,d]` and output gradients `[n,T,p]`. Segment s has the T rows of each
index in `order[bounds[s] : bounds[s + 1]]`, and the gradient gₛ = GₛᵀAₛ. No row is padded, so time
and memory follow the rows. They are not registered with torch, since they trust those indices.
"""

import torch
from torch import Tensor

from fastdp.ops import checks
from fastdp.ops.checks import zeros
from fastdp.ops.library import launch
from fastdp.ops.linear import check_rows


def _check(a: Tensor, g: Tensor, order: Tensor, bounds: Tensor) -> tuple[int, int, int]:
    """Returns S, p and d."""
    count, p, d = check_rows(a, g)
    for name, indices in (("order", order), ("bounds", bounds)):
        checks.dense(name, indices, a, (torch.int64,))
    checks.shape("order", order, (count,))
    checks.axes("bounds", bounds, "S + 1")
    return len(bounds) - 1, p, d


def segment_norms(a: Tensor, g: Tensor, order: Tensor, bounds: Tensor, ghost_rows: int) -> Tensor:
    """Computes ‖gₛ‖² `[S]`, as `numerics.marked` returns it.

    A segment of up to `ghost_rows` rows takes the ghost norm, and a longer one streams gₛ.
    """
    count, _, _ = _check(a, g, order, bounds)
    args = (a, g, order.contiguous(), bounds.contiguous(), ghost_rows)
    return launch("segment_norms", (a, g, bounds[1:]), args, lambda: zeros(a, count))


def segment_products(
    a: Tensor, g: Tensor, order: Tensor, bounds: Tensor, factors: Tensor | None = None
) -> Tensor:
    """Computes every gₛ `[S,p,d]`: kept gradients if the segments are samples.

    With `factors [n]`, each index's rows are scaled first, which gives clipped sums if the segments
    are experts. Rows whose factor is zero add exactly zero, even if they hold NaN.
    """
    shape = _check(a, g, order, bounds)
    if factors is not None:
        checks.factors(factors, a)
        factors = factors.contiguous()
    args = (a, g, order.contiguous(), bounds.contiguous(), factors)
    return launch("segment_products", (a, g, bounds[1:]), args, lambda: zeros(a, *shape))
