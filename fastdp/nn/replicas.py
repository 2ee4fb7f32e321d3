"""Finds the `DistributedDataParallel` around a model, and keeps it from communicating.

Its reducer would replace the clipped sums, and its forward broadcasts buffers, which hangs unless
all ranks have as many physical batches. The optimizer reduces the sums instead.
"""

import functools
import gc
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from fastdp.clipping.ranks import has_process_group
from fastdp.errors import FastDPError
from fastdp.nn.attachment import ModuleHook
from fastdp.nn.inspection import PARALLELISM_REFUSAL

# With all of these off, its forward only moves the inputs and calls the model.
_SWITCHES = (
    "require_backward_grad_sync",
    "require_forward_param_sync",
    "find_unused_parameters",
    "static_graph",
)
_watchers: weakref.WeakSet["Replication"] = weakref.WeakSet()


def _is_a(kind: type, name: str) -> bool:
    """By name, since these classes belong to layers above, or take a second to import."""
    return any(base.__name__ == name for base in kind.__mro__)


def is_wrapper(module: object) -> bool:
    kind: type = type(module)
    return issubclass(kind, DistributedDataParallel) or _is_a(
        kind, "DifferentiallyPrivateDistributedDataParallel"
    )


def unwrapped(model: Any) -> nn.Module:
    while is_wrapper(model):
        model = model.module
    return model


def _on_registration(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    if name == "module" and child is not None and is_wrapper(parent):
        for watcher in list(_watchers):
            watcher.adopt(parent, child)


@functools.cache
def _watch_registrations() -> None:
    nn.modules.module.register_module_module_registration_hook(_on_registration)


def _overlap(one: nn.Module, other: nn.Module) -> bool:
    return any(part is other for part in one.modules()) or any(
        part is one for part in other.modules()
    )


def _outsiders() -> Iterator[Any]:
    """A module does not know what holds it, so wrappers and pipeline stages are searched for."""
    objects = gc.get_objects()
    kinds = {
        kind
        for kind in set(map(type, objects))
        if _is_a(kind, "_PipelineStageBase") or issubclass(kind, nn.Module)
    }
    return (found for found in objects if type(found) in kinds)


def _refusal(wrapper: Any) -> str | None:
    if wrapper.mixed_precision is not None:
        return "mixed_precision swaps the parameters' data. Use torch.autocast"
    if wrapper._delay_all_reduce_params:
        return "delay_all_reduce_named_params writes to the gradients. Leave it out"
    if wrapper._join_config.enable:
        return "join() stands in for steps that a rank does not take. Step on every rank"
    return None


class Replication:
    """The wrappers of one clipper's model, whether they were made before it or after."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._wrappers: list[nn.Module] = []
        # What each wrapper's switches were, by its id, once they have been turned off.
        self._switches: dict[int, dict[str, bool]] = {}
        self._hooks: list[Any] = []
        self._earlier = self._search() if has_process_group() else []
        self._searched_in_forward = False

    def start(self) -> None:
        """Until this is called, nothing has been changed."""
        while self._earlier:
            wrapper = self._earlier.pop()
            self.adopt(wrapper, wrapper.module)
        if has_process_group():
            self._hooks.append(self._model.register_forward_pre_hook(ModuleHook(self._first_call)))
        _watch_registrations()
        _watchers.add(self)

    @property
    def group(self) -> Any:
        """The process group of the replicas, or None if the model has never had a wrapper."""
        if not self._wrappers:
            return None
        return vars(self._wrappers[-1]).get("process_group", torch.distributed.group.WORLD)

    def adopt(self, wrapper: nn.Module, held: nn.Module) -> None:
        """The wrapper may still be under construction."""
        if wrapper not in self._wrappers and _overlap(held, self._model):
            self._wrappers.append(wrapper)
            if isinstance(wrapper, DistributedDataParallel):
                self._hooks.append(wrapper.register_forward_pre_hook(ModuleHook(self._silence)))

    def remove(self) -> None:
        _watchers.discard(self)
        for hook in self._hooks:
            hook.remove()
        for wrapper in self._wrappers:
            vars(wrapper).update(self._switches.pop(id(wrapper), {}))
        self._wrappers.clear()

    def _search(self) -> list[Any]:
        """Returns the wrappers of all models, and refuses a pipeline stage of this one."""
        wrappers = []
        for found in _outsiders():
            if not isinstance(found, nn.Module):
                stage = vars(found).get("submod")
                if stage is not None and _overlap(stage, self._model):
                    raise FastDPError(f"The model is in a PipelineStage. {PARALLELISM_REFUSAL}")
            elif is_wrapper(found) and "module" in vars(found).get("_modules", ()):
                wrappers.append(found)
        return wrappers

    def _first_call(self, model: nn.Module, args: Any) -> None:
        """A stage may be made after the clipper."""
        if not torch.compiler.is_compiling() and not self._searched_in_forward:
            self._search()
            self._searched_in_forward = True

    def _silence(self, wrapper: Any, args: Any) -> None:
        """Before each call, since `no_sync()` and trainers turn the switches on again."""
        if cause := _refusal(wrapper):
            raise FastDPError(f"DistributedDataParallel's {cause}.")
        if id(wrapper) not in self._switches:
            # Inside `no_sync()` the first two are off for now, and not for good.
            found = {name: name in _SWITCHES[:2] or getattr(wrapper, name) for name in _SWITCHES}
            self._switches[id(wrapper)] = found
        for name in _SWITCHES:
            setattr(wrapper, name, False)
