"""A sharded model's checkpoint holds whole tensors, so any number of ranks can load it."""

import copy
import os
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from fastdp.clipping.ranks import Ranks
from fastdp.nn.fsdp import is_dtensor
from fastdp.privacy import checkpoint


def _changed(value: Any, change: Callable[[Any], Any]) -> Any:
    """A copy with `change` applied to each sharded tensor."""
    if isinstance(value, dict):
        changed = copy.copy(value)
        for key, item in value.items():
            changed[key] = _changed(item, change)
        return changed
    if type(value) in (list, tuple):
        return type(value)(_changed(item, change) for item in value)
    return change(value) if is_dtensor(value) else value


def save_gathered(states: dict[str, Any], path: checkpoint.File, options: dict[str, Any]) -> None:
    """If anything is sharded, all its ranks call this, and return when the first has written."""
    sharded: list[Any] = []
    _changed(states, sharded.append)
    if not sharded:
        checkpoint.save(states, path, options)
        return
    mesh = sharded[0].device_mesh
    ranks = Ranks.of(mesh.get_group() if mesh.ndim == 1 else None)
    ranks = ranks.near(tensor.device for tensor in sharded)
    writes = ranks.index == 0 or not isinstance(path, str | os.PathLike)

    def gathered(tensor: Any) -> Tensor | None:
        # A bare device type would move a shard that is on a GPU to the current one.
        offloaded = tensor.device.type != mesh.device_type
        whole = tensor.detach().to(mesh.device_type if offloaded else tensor.device).full_tensor()
        return whole.cpu() if writes else None

    states, failed = _changed(states, gathered), True
    try:
        if writes:
            checkpoint.save(states, path, options)
        failed = False
    finally:
        reports = ranks.exchange([failed])
    if [True] in reports:
        rank = ranks.members[reports.index([True])]
        raise OSError(f"The checkpoint was not saved, and the error of rank {rank} says why.")


def _shard(whole: Any, like: Any) -> Any:
    """Needs no communication. What does not fit is left for `load_state_dict` to refuse."""
    if not (is_dtensor(like) and type(whole) is Tensor and whole.shape == like.shape):
        return whole
    from torch.distributed.tensor import distribute_tensor

    shard = distribute_tensor(whole, like.device_mesh, like.placements, src_data_rank=None)
    # A view would keep the whole tensor in memory.
    return shard.to(like.device, copy=True)


def sharded_like(weights: Mapping[str, Any], current: Mapping[str, Any]) -> Mapping[str, Any]:
    if not any(map(is_dtensor, current.values())):
        return weights
    sharded: Any = copy.copy(weights)
    sharded.update((name, _shard(value, current.get(name))) for name, value in weights.items())
    return sharded


def sharded_for(state: dict[str, Any], optimizer: Optimizer) -> dict[str, Any]:
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    if not any(map(is_dtensor, parameters)):
        return state
    numbers = [number for group in state["param_groups"] for number in group["params"]]
    by_number = dict(zip(numbers, parameters, strict=False))
    moments = {
        number: {name: _shard(value, by_number.get(number)) for name, value in own.items()}
        for number, own in state["state"].items()
    }
    return {**state, "state": moments}
