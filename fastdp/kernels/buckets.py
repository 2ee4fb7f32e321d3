"""Pads segments of unequal length in groups of similar ones, so that the cost follows the rows."""

from collections.abc import Sequence

import torch
from torch import Tensor

# No segment of a bucket is this many times shorter than its longest.
_SPREAD = 1.4


def buckets(lengths: Sequence[int]) -> list[list[int]]:
    """The numbers of the segments that are not empty, in groups. Each has its longest first."""
    found: list[list[int]] = []
    for number in sorted(range(len(lengths)), key=lengths.__getitem__, reverse=True):
        if found and lengths[number] * _SPREAD >= lengths[found[-1][0]]:
            found[-1].append(number)
        elif lengths[number]:
            found.append([number])
    return found


def padded(rows: Tensor, order: Tensor, bounds: Tensor, numbers: Tensor, length: int) -> Tensor:
    """`[len(numbers), length, ...]`: the rows of those segments, followed by zeros.

    Segment s has the rows `order[bounds[s] : bounds[s + 1]]`.
    """
    places = bounds[numbers, None] + torch.arange(length, device=order.device)
    picked = rows.index_select(0, order[places.clamp(max=len(order) - 1)].flatten())
    is_padding = (places >= bounds[numbers + 1, None]).view(-1, *[1] * (rows.dim() - 1))
    return picked.masked_fill_(is_padding, 0).unflatten(0, places.shape)
