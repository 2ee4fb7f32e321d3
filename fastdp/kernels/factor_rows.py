"""The clip factors of a kernel for N tensors or layers: `[B]` for all, or `[B,N]` for each."""

from torch import Tensor


def of_entry(factors: Tensor, entry: int) -> Tensor:
    """The factors `[B]` of one entry of the list."""
    return factors if factors.dim() == 1 else factors[:, entry]


def in_memory(factors: Tensor) -> tuple[Tensor, int]:
    """Returns them with each entry's contiguous, and how far apart those of two entries start."""
    if factors.dim() == 1:
        return factors.contiguous(), 0
    return factors.T.contiguous(), factors.shape[0]
