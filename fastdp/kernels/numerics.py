"""The rules that keep rounding from breaking the bound, for every backend (docs/numerics.md).

Where a sample's rows cancel, rounding in its norm and in the sum is large beside what is left. The
norm kernels *mark* such a sample, and its gradient is then formed, for the norm and for the sum.
"""

import math

import torch
from torch import Tensor

# The margin of the public norm ops, in units of u·S², with u the unit roundoff.
BASE_ROUNDINGS = 4.0
# Unrelated rows give a squared norm near their `diagonal`. They count as cancelling if it is this
# many times smaller. On three pretrained transformers, no layer came below a third.
CANCELLATION = 4.0
# A streamed norm's error grows only with the root of the cancellation, so it bears this much more.
STREAM_SLACK = 64.0
# The factor of safety in the margins of a tied weight.
TIED_ROUNDINGS = 16.0
# A Gram entry adds at most this many terms in sequence; longer rows are summed in two levels.
GRAM_RUN = 1024
# The grouped kernels use shorter runs, since starting a new one costs them little.
GROUPED_GRAM_RUN = 256
# Tensor cores truncate as they add, so a clipped sum starts a new accumulator after this many rows.
TENSOR_CORE_SUM_RUN = 16_384


def wide(dtype: torch.dtype) -> torch.dtype:
    """The dtype of norms, clip factors, kept gradients and sums for inputs of `dtype`."""
    return torch.float64 if dtype == torch.float64 else torch.float32


def kept_dtype(dtype: torch.dtype) -> torch.dtype:
    """The dtype in which tensor cores keep gradients. fp16 lacks the range for them."""
    return torch.bfloat16 if dtype.itemsize == 2 else dtype


def unit_roundoff(dtype: torch.dtype) -> float:
    return torch.finfo(dtype).eps / 2


def underflow_floor(width: int, dtype: torch.dtype) -> float:
    """Returns what to add to a row's squared norm so that underflow in it leads to a mark."""
    return width * torch.finfo(dtype).tiny / (BASE_ROUNDINGS * unit_roundoff(dtype))


def total_floor(dtype: torch.dtype) -> float:
    """Returns what to add to a sample's squared norm: what 2³⁶ squares can lose to underflow."""
    return torch.finfo(dtype).tiny * 2.0**36


def negligible(dtype: torch.dtype) -> float:
    """Returns the squared norm up to which no sample is marked. It spares gradients of zero."""
    return torch.finfo(dtype).tiny * 2.0**62


def gram_roundings(width: int) -> int:
    """Returns the worst error of a Gram entry over rows of `width`, in units of the roundoff."""
    return min(width, GRAM_RUN) + width // GROUPED_GRAM_RUN


def diagonal(a_squares: Tensor, g_squares: Tensor, d: int, p: int) -> Tensor:
    """Σₜ‖Aₜ‖²‖Gₜ‖², from the rows' squared norms `[..., T]`. Padding adds nothing to it."""
    a_squares = a_squares + underflow_floor(d, a_squares.dtype)
    return (a_squares * (g_squares + underflow_floor(p, g_squares.dtype))).sum(-1)


def marked(squares: Tensor, diagonal: Tensor) -> Tensor:
    """Returns the squared norms that can be trusted, and minus an upper bound for the others.

    Those are the samples whose rows cancel, and with -inf those that overflow or hold NaN.
    """
    bound = torch.maximum(squares, diagonal / CANCELLATION).nan_to_num(math.inf, math.inf)
    is_trusted = (bound <= squares.clamp(min=negligible(bound.dtype))) & (bound < math.inf)
    return torch.where(is_trusted, bound, -bound)


def of_tied(
    lookups: Tensor,
    outputs: Tensor,
    cross: Tensor,
    diagonal: Tensor | None,
    widths: tuple[int, int],
) -> Tensor:
    """Adds up the squared norms of an embedding and of its tied layer, and their cross term.

    There is a margin only where the two cancel each other, and where the layer's rows cancel, for
    which `diagonal` is not zero. Neither depends on the padded width.
    """
    unit, apart = unit_roundoff(lookups.dtype), lookups + outputs
    if diagonal is not None:
        cross = cross + TIED_ROUNDINGS * unit * lookups.sqrt() * diagonal.sqrt()
        cross = torch.fmin(cross, 2 * lookups.sqrt() * outputs.sqrt())
    total = (apart + cross).clamp(min=0)
    roundings = TIED_ROUNDINGS * sum(map(gram_roundings, widths))
    return total + roundings * unit * (apart - CANCELLATION * total).clamp(min=0)


def with_base_margin(squares: Tensor, s_squared: Tensor) -> Tensor:
    """Adds 4u·S² to squared norms, where S = Σₜ‖Aₜ‖‖Gₜ‖."""
    return squares + BASE_ROUNDINGS * unit_roundoff(squares.dtype) * s_squared


def with_sum_margin(squares: Tensor, diagonal: Tensor, rows: int) -> Tensor:
    """Raises the squared norms of formed gradients, for a sum that rounds in another way.

    Adding up T rows loses at most (T + 2)·u·S, and S² is at most T times the diagonal.
    """
    s_squared = rows * diagonal
    linear = squares.sqrt() + (rows + 2) * unit_roundoff(squares.dtype) * s_squared.sqrt()
    return torch.minimum(linear.square(), with_base_margin(squares, s_squared))
