"""Describes many tensors to one launch. `device/table.py` reads the description."""

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor


def tensor_table(
    entries: Sequence[tuple[int, ...]], pieces: Sequence[int], device: torch.device
) -> Tensor:
    """One int64 row for each tensor: the number of its first piece of work, then its entry.

    Entries hold raw addresses, so the caller keeps those tensors alive until it has launched.
    """
    firsts = itertools.accumulate(pieces, initial=0)
    rows = [(first, *entry) for first, entry in zip(firsts, entries, strict=False)]
    # A copy from pinned memory is queued on the stream, and the host does not wait for it.
    table = torch.tensor(rows, dtype=torch.int64, device="cpu", pin_memory=device.type == "cuda")
    return table.to(device, non_blocking=True)
