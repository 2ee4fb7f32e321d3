"""Finds the `DistributedDataParallel` around a model, and keeps it from communicating.

Its reducer would replace the clipped sums, and its forward broadcasts buffers, which hangs unless
all ranks have as many physical batches. The optimizer reduces the sums instead.

A module does not know what holds it, so a wrapper is found in one of three ways:

- The clipper was given it.
- It is made while the clipper lives, which a hook on the registration of modules sees.
- It is older, and the clipper was given the model inside it. A hook on the calls of all modules
  then waits for its first one.
"""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.nn.modules import module as torch_modules
from torch.nn.parallel import DistributedDataParallel
from torch.utils.hooks import RemovableHandle

from fastdp._distributed.collectives import has_process_group
from fastdp._distributed.topology import Topology
from fastdp._engine import process_state
from fastdp._engine.clip_functions import ClipFunction
from fastdp._engine.clipped_sum import ClippedSum
from fastdp._engine.hooks import weakly
from fastdp._torch_compat import distributed
from fastdp._torch_compat.modules import is_compile_wrapper
from fastdp.errors import FastDPError
from fastdp.nn.attachment import ModuleHook

_topologies: weakref.WeakSet["Replicated"] = weakref.WeakSet()
_plain_wrappers: weakref.WeakSet["PlainWrapper"] = weakref.WeakSet()


class PlainWrapper(nn.Module):
    """Says that the default group trains `module`, and does nothing else."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module
        _plain_wrappers.add(self)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.module(*args, **kwargs)


def is_wrapper(module: object) -> bool:
    return isinstance(module, DistributedDataParallel | PlainWrapper)


def unwrapped(model: Any) -> nn.Module:
    while is_wrapper(model):
        model = model.module
    return model


def overlap(one: nn.Module, other: nn.Module) -> bool:
    """Whether either module is, or is a part of, the other."""
    return any(part is other for part in one.modules()) or any(
        part is one for part in other.modules()
    )


def _on_registration(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    if name == "module" and child is not None and is_wrapper(parent):
        for topology in list(_topologies):
            topology.adopt(parent, child)


def _watching_registrations() -> RemovableHandle:
    return torch_modules.register_module_module_registration_hook(_on_registration)


def _refusal(wrapper: Any) -> str | None:
    if wrapper.mixed_precision is not None:
        return "mixed_precision swaps the parameters' data. Use torch.autocast"
    if distributed.delays_all_reduce(wrapper):
        return "delay_all_reduce_named_params writes to the gradients. Leave it out"
    if distributed.is_joining(wrapper):
        return "join() stands in for steps that a rank does not take. Step on every rank"
    return None


class Replicated(Topology):
    """Each rank has the whole model. Without a wrapper this is one process, so far."""

    def __init__(self, given: nn.Module, clipped: ClippedSum, clip_function: ClipFunction) -> None:
        super().__init__(clipped, clip_function)
        self._model = unwrapped(given)
        self._earlier = [*filter(is_wrapper, given.modules()), *_plain_wrappers]
        self._wrappers: list[nn.Module] = []
        # What each wrapper's switches were, by its id, once they have been turned off.
        self._switches: dict[int, dict[str, bool]] = {}
        self._hooks: list[RemovableHandle] = []
        # Set for as long as an older wrapper may yet be called.
        self._stop_waiting: Callable[[], object] | None = None
        self._may_have_reducer = self._has_had_samples = False

    @property
    def group(self) -> Any:
        if not self._wrappers:
            return None
        return vars(self._wrappers[-1]).get("process_group", torch.distributed.group.WORLD)

    @property
    def likely_group(self) -> Any:
        # This rank may not have had a batch yet, and so no call of the wrapper.
        is_likely = self._may_have_reducer and not self._has_had_samples
        return torch.distributed.group.WORLD if is_likely else None

    def start(self) -> None:
        while self._earlier:
            wrapper: Any = self._earlier.pop()
            self.adopt(wrapper, wrapper.module)
        process_state.require(_watching_registrations)
        _topologies.add(self)
        if has_process_group() and not self._wrappers:
            # A graph that is still alive looks the same, so no sample is ever summed on this alone.
            trainable = (one for one in self._model.parameters() if one.requires_grad)
            self._may_have_reducer = any(map(distributed.is_accumulator_held, trainable))
            self.sum.hooks.before_writing.register(weakly(self._before_writing))
            hook = torch_modules.register_module_forward_pre_hook(weakly(self._before_any_call))
            self._stop_waiting = weakref.finalize(self, hook.remove)

    def adopt(self, wrapper: nn.Module, held: nn.Module) -> bool:
        """Takes charge of a wrapper, if it is this model's. It may still be under construction."""
        if wrapper in self._wrappers or not overlap(held, self._model):
            return False
        self._wrappers.append(wrapper)
        if isinstance(wrapper, DistributedDataParallel):
            self._hooks.append(wrapper.register_forward_pre_hook(ModuleHook(self._silence)))
        self._end_waiting()
        return True

    def remove(self) -> None:
        _topologies.discard(self)
        self._end_waiting()
        for hook in self._hooks:
            hook.remove()
        for wrapper in self._wrappers:
            vars(wrapper).update(self._switches.pop(id(wrapper), {}))
        self._wrappers.clear()

    def _before_writing(self, samples: int) -> None:
        self._has_had_samples |= samples > 0
        if self._has_had_samples and not self._may_have_reducer:
            self._end_waiting()

    def _before_any_call(self, module: Any, args: Any) -> None:
        if torch.compiler.is_compiling():
            return
        for part in module.modules() if is_compile_wrapper(module) else (module,):
            if isinstance(part, DistributedDataParallel) and self.adopt(part, part.module):
                # The hook that `adopt` adds comes too late for a call that has begun.
                self._silence(part, args)

    def _end_waiting(self) -> None:
        if self._stop_waiting is not None:
            self._stop_waiting()
            self._stop_waiting = None

    def _silence(self, wrapper: Any, args: Any) -> None:
        """Turns communication off before each call: `no_sync()` and trainers turn it on again."""
        if id(wrapper) not in self._switches:
            distributed.check_ddp(wrapper)
            found = {name: getattr(wrapper, name) for name in distributed.DDP_SWITCHES}
            # Inside `no_sync()` these are off for now, and not for good.
            self._switches[id(wrapper)] = found | dict.fromkeys(distributed.DDP_SYNC_SWITCHES, True)
        if cause := _refusal(wrapper):
            raise FastDPError(f"DistributedDataParallel's {cause}.")
        for name in distributed.DDP_SWITCHES:
            setattr(wrapper, name, False)
