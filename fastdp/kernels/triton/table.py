"""Describes many tensors to one launch. `device/table.py` reads the description."""

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor


def tensor_table(
    entries: Sequence[tuple[int, ...]], pieces: Sequence[int], device: torch.device
) -> Tensor:
    """Builds an int64 table on `device` that describes many tensors to one launch.

    A tensor's work is divided into `pieces`. Its row holds the index of its first piece, then its
    entry. Entries hold raw addresses, so the caller keeps those tensors alive until the launch.
    """
    firsts = itertools.accumulate(pieces, initial=0)
    rows = [(first, *entry) for first, entry in zip(firsts, entries, strict=False)]
    # A copy from pinned memory is queued on the stream, and the host does not wait for it.
    table = torch.tensor(rows, dtype=torch.int64, device="cpu", pin_memory=device.type == "cuda")
    return table.to(device, non_blocking=True)
