"""Describes many tensors to one launch. `device/table.py` reads the description."""

import array
import itertools
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

# Some tensors' entries, and how many pieces each one's work is divided into.
Description = tuple[Sequence[tuple[int, ...]], Sequence[int]]


def tensor_tables(descriptions: Iterable[Description], device: torch.device) -> list[Tensor]:
    """Builds int64 tables on `device`, in one copy. Each describes many tensors to one launch.

    A tensor's row holds the index of its first piece, then its entry. Entries hold raw addresses,
    so the caller keeps those tensors alive until the launch.
    """
    values, places = array.array("q"), []
    for entries, pieces in descriptions:
        places.append((len(entries), len(entries[0]) + 1, len(values)))
        firsts = itertools.accumulate(pieces, initial=0)
        rows = zip(firsts, *zip(*entries, strict=True), strict=False)
        values.fromlist(list(itertools.chain.from_iterable(rows)))
        # Triton would compile again for a table that is not aligned to 16 bytes.
        values.extend([0] * (len(values) % 2))
    whole = torch.empty(
        len(values), dtype=torch.int64, device="cpu", pin_memory=device.type == "cuda"
    )
    whole.numpy()[:] = values
    # A copy from pinned memory is queued on the stream, and the host does not wait for it.
    whole = whole.to(device, non_blocking=True)
    return [whole.as_strided((rows, width), (width, 1), start) for rows, width, start in places]


def tensor_table(
    entries: Sequence[tuple[int, ...]], pieces: Sequence[int], device: torch.device
) -> Tensor:
    return tensor_tables([(entries, pieces)], device)[0]
