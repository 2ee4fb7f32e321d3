"""Gathers a sharded model's tensors for a checkpoint, which any number of ranks can then load."""

import copy
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from fastdp._containers import leaves_of, map_leaves
from fastdp._distributed.collectives import Ranks
from fastdp._torch_compat.distributed import is_dtensor


def save_gathered(
    states: dict[str, Any], write: Callable[[dict[str, Any]], None], *, on_every_rank: bool
) -> None:
    """Calls `write` with whole tensors in place of sharded ones, on the first rank or on all.

    If anything is sharded, all its ranks call this, and they return when the writing is done.
    """
    sharded = list(filter(is_dtensor, leaves_of(states)))
    if not sharded:
        write(states)
        return
    mesh = sharded[0].device_mesh
    ranks = Ranks.of(mesh.get_group() if mesh.ndim == 1 else None)
    ranks = ranks.near(tensor.device for tensor in sharded)
    writes = ranks.index == 0 or on_every_rank

    def gathered(tensor: Any) -> Any:
        if not is_dtensor(tensor):
            return tensor
        # A bare device type would move a shard that is on a GPU to the current one.
        offloaded = tensor.device.type != mesh.device_type
        whole = tensor.detach().to(mesh.device_type if offloaded else tensor.device).full_tensor()
        return whole.cpu() if writes else None

    states, failed = map_leaves(gathered, states), True
    try:
        if writes:
            write(states)
        failed = False
    finally:
        reports = ranks.exchange([failed])
    if [True] in reports:
        rank = ranks.members[reports.index([True])]
        raise OSError(f"The checkpoint was not saved, and the error of rank {rank} says why.")


def _shard(whole: Any, like: Any) -> Any:
    """Cuts out this rank's shard. What does not fit is left for `load_state_dict` to refuse."""
    if not (is_dtensor(like) and type(whole) is Tensor and whole.shape == like.shape):
        return whole
    from torch.distributed.tensor import distribute_tensor

    shard = distribute_tensor(whole, like.device_mesh, like.placements, src_data_rank=None)
    # A view would keep the whole tensor in memory.
    return shard.to(like.device, copy=True)


def shard_weights(weights: Mapping[str, Any], current: Mapping[str, Any]) -> Mapping[str, Any]:
    """Returns a checkpoint's `weights`, sharded as the model's `current` ones are."""
    if not any(map(is_dtensor, current.values())):
        return weights
    sharded: Any = copy.copy(weights)
    sharded.update((name, _shard(value, current.get(name))) for name, value in weights.items())
    return sharded


def shard_optimizer_state(state: dict[str, Any], optimizer: Optimizer) -> dict[str, Any]:
    """Returns a checkpoint's `state`, sharded as the optimizer's parameters are."""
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
