"""Private names of FSDP2 (`fully_shard`), and the methods of it that fastdp replaces."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from fastdp._torch_compat.lookup import require
from fastdp._torch_compat.runtime import without_torch_function

# What is read or replaced on a group of parameters, on one of its parameters, and on a module's
# state. Replacing a method that FSDP no longer has would raise no error.
_GROUP: tuple[str, ...] = ("unshard", "pre_forward", "post_backward", "reduce_grads")
_GROUP += ("unshard_in_backward", "is_unsharded", "mesh_info", "device", "_all_gather_result")
_GROUP += ("_use_post_forward_mesh", "_sharded_state", "_training_state")
_PARAMETER = ("sharded_param", "sharded_state", "is_dtensor")
_STATE = ("_is_root", "_root_post_backward_final_callback")


def is_sharded(kind: type) -> bool:
    """Whether `fully_shard` made this class. By name, since importing FSDP takes a second."""
    return any(base.__name__ == "FSDPModule" for base in kind.__mro__)


def check(module: Any) -> None:
    """Refuses by name an FSDP that lacks anything that this file relies on."""
    require(module, ["_get_fsdp_state"])
    state = module._get_fsdp_state()
    require(state, (*_STATE, "_state_ctx"))
    require(state._state_ctx, ("iter_forward_root", "is_last_backward"))
    for group in groups_of(module):
        require(group, _GROUP)
        require(type(group._training_state), ("PRE_BACKWARD", "IDLE"))
        require(type(group._sharded_state), ["SHARDED"])
        for held in group.fsdp_params:
            require(held, _PARAMETER)


def sharded_modules(model: nn.Module) -> list[Any]:
    return [module for module in model.modules() if is_sharded(type(module))]


def groups_of(module: Any) -> list[Any]:
    """The groups of parameters that a sharded module gathers, without those of sharded children."""
    state = module._get_fsdp_state()
    groups = getattr(state, "_fsdp_param_groups", None)
    return list(filter(None, [state._fsdp_param_group])) if groups is None else groups


def parameter_pairs(group: Any) -> Iterator[tuple[Tensor, Tensor]]:
    """Each parameter as the layers see it and as it is stored. They are one until gathered."""
    for held in group.fsdp_params:
        yield getattr(held, "_unsharded_param", held.sharded_param), held.sharded_param


def is_tensor_parallel(group: Any) -> bool:
    return any(held.is_dtensor for held in group.fsdp_params)


def end_iteration(module: Any) -> None:
    """Does what the end of a backward pass would, for a forward that had none, or a failed one."""
    state = module._get_fsdp_state()
    if state._is_root:
        state._state_ctx.iter_forward_root = None
        with _replaced(state._state_ctx, is_last_backward=True):
            state._root_post_backward_final_callback()


@contextlib.contextmanager
def _replaced(owner: Any, **values: Any) -> Iterator[None]:
    earlier = {name: getattr(owner, name) for name in values}
    vars(owner).update(values)
    try:
        yield
    finally:
        vars(owner).update(earlier)


class Unit:
    """The parameters that FSDP gathers together."""

    def __init__(self, group: Any) -> None:
        self.group = group

    @property
    def mesh(self) -> Any:
        return self.group.mesh_info.mesh

    @property
    def device(self) -> torch.device:
        """Where the parameters are gathered, even if their shards are kept on the CPU."""
        return self.group.device

    @property
    def reshards_to_smaller_mesh(self) -> bool:
        return self.group._use_post_forward_mesh

    @property
    def in_backward(self) -> bool:
        return self.group._training_state.name == "PRE_BACKWARD"

    def attach(
        self,
        ask: Callable[[Callable[[], None]], None],
        after_backward: Callable[[], None],
    ) -> None:
        """Takes over the unit's collectives until `detach`.

        `ask` is handed each all-gather, to run when the other ranks are ready for it. FSDP's own
        reduction of gradients is turned off.
        """
        group, kind = self.group, type(self.group)

        def unshard(async_op: bool = False) -> None:
            idle = group._all_gather_result is None and not group.is_unsharded
            if idle and (group.unshard_in_backward or not self.in_backward):
                with without_torch_function():
                    ask(lambda: kind.unshard(group, async_op))

        def post_backward(*call: Any) -> None:
            # Its own reduction would average, and only over the gradients that this rank has.
            with _replaced(group, reduce_grads=False):
                kind.post_backward(group, *call)
            after_backward()

        for method in (unshard, post_backward):
            setattr(group, method.__name__, torch.compiler.disable(method))

    def detach(self) -> None:
        for name in ("unshard", "post_backward"):
            vars(self.group).pop(name, None)

    def lend_shards(self) -> None:
        """Takes part in an all-gather that only other ranks need, and stays as it was."""
        group = self.group
        sharded, idle = type(group._sharded_state).SHARDED, type(group._training_state).IDLE
        with contextlib.ExitStack() as stack:
            for held in group.fsdp_params:
                stack.enter_context(_replaced(held, sharded_state=sharded))
            stack.enter_context(
                _replaced(
                    group, _sharded_state=sharded, _training_state=idle, _all_gather_result=None
                )
            )
            type(group).unshard(group, False)
