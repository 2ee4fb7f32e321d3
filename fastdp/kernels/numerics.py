"""The rounding margins that keep the bound, shared by every backend (see docs/numerics.md)."""

import torch
from torch import Tensor

# The margin on every ghost, stream and embedding norm, in units of u·S², with u the unit roundoff.
BASE_ROUNDINGS = 4.0
# Unrelated rows give a squared norm near S²/T. Rows count as cancelling if it is this many times
# smaller.
CANCELLATION = 4.0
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
    """Returns what to add to a row's squared norm so that the margin also covers underflow."""
    return width * torch.finfo(dtype).tiny / (BASE_ROUNDINGS * unit_roundoff(dtype))


def total_floor(dtype: torch.dtype) -> float:
    """Returns what to add to a sample's squared norm: what 2³⁶ squares can lose to underflow."""
    return torch.finfo(dtype).tiny * 2.0**36


def gram_roundings(width: int, truncating: bool = False) -> float:
    """Returns the worst error of a Gram entry over rows of `width`, in units of the roundoff.

    Adding n equal terms in sequence loses up to n/2 units, or n on tensor cores, which truncate.
    """
    if truncating:
        return min(width, GRAM_RUN) + width // GROUPED_GRAM_RUN
    return (min(width, GRAM_RUN) + width // GRAM_RUN) / 2


def magnitude(a_squares: Tensor, g_squares: Tensor, d: int, p: int) -> Tensor:
    """S = Σₜ‖Aₜ‖‖Gₜ‖, from the rows' squared norms `[..., T]`."""
    a_norms = (a_squares + underflow_floor(d, a_squares.dtype)).sqrt()
    g_norms = (g_squares + underflow_floor(p, g_squares.dtype)).sqrt()
    return (a_norms * g_norms).sum(-1)


def with_base_margin(squares: Tensor, s_squared: Tensor) -> Tensor:
    """Adds 4u·S² to squared norms, to cover the clipped sum's rounding.

    The sum adds a sample's rows in another order than the norm did, so it rounds differently.
    """
    return squares + BASE_ROUNDINGS * unit_roundoff(squares.dtype) * s_squared


def with_ghost_margin(
    squares: Tensor, s: Tensor, rows: int, d: int, p: int, truncating: bool = False
) -> Tensor:
    """Raises a computed ⟨AAᵀ, GGᵀ⟩ by what rounding may have taken from it.

    The Grams' own error matters only where rows cancel, so it is phased in with the cancellation.
    NaN stays NaN.
    """
    squares = squares.clamp(min=0)
    s_squared = s * s
    cancelled = (s_squared - CANCELLATION * rows * squares).clamp(min=0)
    roundings = gram_roundings(d, truncating) + gram_roundings(p, truncating)
    gram_error = roundings * unit_roundoff(squares.dtype)
    return with_base_margin(squares, s_squared) + gram_error * cancelled
