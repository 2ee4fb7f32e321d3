"""The rounding margins that keep the bound, shared by every backend (see docs/numerics.md)."""

import torch
from torch import Tensor

# The margin that every factored norm carries, in roundings of S².
BASE_ROUNDINGS = 4.0
# Unrelated rows give a squared norm near S²/T. This far below that, rows count as cancelling.
CANCELLATION = 4.0
# A Gram entry adds at most this many terms in sequence; longer rows are summed in two levels.
GRAM_RUN = 1024
# The grouped kernels, which lose little time at the end of a run, take shorter ones.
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
    """Added to a row's squared norm, so that the margin covers products that underflow."""
    return width * torch.finfo(dtype).tiny / (BASE_ROUNDINGS * unit_roundoff(dtype))


def total_floor(dtype: torch.dtype) -> float:
    """Added to a sample's squared norm: what 2³⁶ squares can lose by underflow."""
    return torch.finfo(dtype).tiny * 2.0**36


def gram_roundings(width: int, truncating: bool = False) -> float:
    """The error of a Gram entry, in roundings: n equal terms added in sequence lose up to n/2.

    On tensor cores, which truncate, they lose up to n.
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
    """Covers the rounding of a sum that adds a sample's rows in another order than its norm."""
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
