"""Casts a weight once for an autocast region, as torch does, however many sites use it.

A site casts and saves its weight itself, where autocast's own cache does not apply.
"""

import contextlib
import threading
import weakref
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import torch
from torch import Tensor

from fastdp._engine.sample_grads.shared import Part
from fastdp._torch_compat.runtime import pack_hook, without_torch_dispatch, without_torch_function
from fastdp._torch_compat.tensors import version_of

# The weight, which keeps its id from being reused, what it held when it was cast, and the copy.
Copies = dict[Hashable, tuple[Tensor, Hashable, Tensor]]


class _State(threading.local):
    def __init__(self) -> None:
        self.marker: Callable[[], Any] = lambda: None
        self.block: Copies | None = None


_state = _State()


def _new_marker() -> Tensor:
    """Returns a tensor that lives until the region ends, since autocast caches a cast of it."""
    # The user's hooks are not shown its product. Where hooks are disabled there are none.
    own_hooks = torch.autograd.graph.saved_tensors_hooks(Tensor.detach, Tensor.detach)
    with (
        without_torch_function(),
        without_torch_dispatch(),
        torch.enable_grad(),
        contextlib.nullcontext() if pack_hook() is None else own_hooks,
        torch.autocast("cpu", torch.bfloat16),
    ):
        marker = torch.empty(0, 0, dtype=torch.float32, device="cpu", requires_grad=True)
        torch.mm(marker, marker)
    vars(marker)["copies"] = {}
    return marker


def _region_copies() -> Copies | None:
    """The casts of the present autocast region, or None if none may outlive its call."""
    # A checkpoint saves no copy, and must run the same ops when it runs again.
    checkpointed = getattr(pack_hook(), "__module__", None) == "torch.utils.checkpoint"
    if checkpointed or not torch.is_autocast_cache_enabled():
        return None
    if (marker := _state.marker()) is None:
        _state.marker = weakref.ref(marker := _new_marker())
    return vars(marker)["copies"]


def cast(weight: Tensor, part: Part | None, dtype: torch.dtype) -> Tensor:
    """Returns that part of the weight in `dtype`. Call it without grad; never write to it."""
    used = weight if part is None else part.of(weight)
    if weight.dtype == dtype:
        return used
    copies = _region_copies() if weight.is_leaf and weight.requires_grad else None
    copies = _state.block if copies is None else copies
    if copies is None or weight.is_inference():
        return used.to(dtype)
    key = id(weight), part, dtype
    # Assigning to `.data` changes the memory, and not the version.
    held = version_of(weight), weight.untyped_storage(), weight.storage_offset()
    if key not in copies or copies[key][1] != held:
        copies[key] = weight, held, used.to(dtype)
    return copies[key][2]


@contextlib.contextmanager
def shared() -> Iterator[None]:
    """Casts each weight once in the block, which stands for one call of a fused function."""
    earlier, _state.block = _state.block, {}
    try:
        yield
    finally:
        _state.block = earlier


def forget() -> None:
    """Drops the copies. A region may span an update, which need not advance any version."""
    if (marker := _state.marker()) is not None:
        vars(marker)["copies"].clear()
