"""Everything that a clipper adds to a model, so that it can be taken off again."""

import sys
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

from fastdp._containers import tensors_in
from fastdp._engine.interception.mode import Interceptor
from fastdp._engine.interception.scope import CompiledScope
from fastdp._engine.sites.ports import Port
from fastdp._torch_compat.modules import is_compile_wrapper, own_parameters
from fastdp._torch_compat.runtime import is_being_compiled
from fastdp.nn.inspection import forward_check
from fastdp.nn.layers import DPLayer, Embedding
from fastdp.nn.watching import Watch, enter_scope, leave_scope

# A module answers to one clipper. The hooks on the model keep an attachment alive.
_attachments: weakref.WeakValueDictionary[int, "Attachment"] = weakref.WeakValueDictionary()

_EMPTY_BATCH = (
    "The model was given an empty batch, as Poisson sampling draws at times, and cannot take one. "
    "Pass pad_empty=True to PoissonLoader or make_private."
)


class ModuleHook:
    """A hook that does nothing in a copy or a pickle of its model."""

    def __init__(self, function: Callable[..., None] | None = None) -> None:
        self.function = function

    def __call__(self, *args: Any) -> None:
        if self.function is not None:
            self.function(*args)

    def __reduce__(self) -> tuple[Any, ...]:
        return ModuleHook, ()


class LayerPort(Port):
    """The port of a DP layer, which also needs to know whether it is being intercepted."""

    def __init__(self, layer: nn.Module, interceptor: Interceptor) -> None:
        super().__init__(interceptor.sites.channel, layer)
        self.interceptor = interceptor


def _needs_scope(module: nn.Module) -> bool:
    """Whether a compiled call of it must be intercepted."""
    loose = any(parameter is not None for parameter in own_parameters(module).values())
    tables = any(isinstance(child, Embedding) for child in module.children())
    return not isinstance(module, DPLayer) and (loose or tables)


def _bracket(
    module: nn.Module, before: Callable[..., None], after: Callable[..., None]
) -> list[RemovableHandle]:
    return [
        module.register_forward_pre_hook(ModuleHook(before), with_kwargs=True, prepend=True),
        module.register_forward_hook(ModuleHook(after), with_kwargs=True, always_call=True),
    ]


class Attachment:
    """The ports and hooks of one clipper on its model. It takes over from any earlier clipper."""

    def __init__(
        self,
        model: nn.Module,
        channel: int,
        after_forward: Callable[..., None],
        on_takeover: Callable[[], None],
    ) -> None:
        self.on_takeover = on_takeover
        self._modules = dict(model.named_modules())
        for module in self._modules.values():
            if earlier := _attachments.get(id(module)):
                earlier.on_takeover()
        self.interceptor = Interceptor(channel)
        self._after_forward = after_forward
        self._ports: list[Port] = []
        self._hooks = _bracket(model, self._before_model, self._after_model)
        for name, module in self._modules.items():
            if isinstance(module, DPLayer):
                vars(module)["_port"] = port = LayerPort(module, self.interceptor)
                self._ports.append(port)
            if scoped := _needs_scope(module):
                self._ports.append(Port(channel, module))
                vars(module)["_scope"] = CompiledScope(self._ports[-1])
            if isinstance(module, DPLayer) or scoped or module is model:
                _attachments[id(module)] = self
            if check := forward_check(name, module):
                self._hooks.append(module.register_forward_pre_hook(ModuleHook(check)))
        self._has_empty_input = False
        self.watch = Watch(model, self.interceptor, _bracket)

    @property
    def was_compiled(self) -> bool:
        """Whether a compiled graph of the model has run backward."""
        return any(port.was_compiled for port in self._ports)

    def remove(self) -> None:
        self.watch.remove()
        for hook in self._hooks:
            hook.remove()
        self._ports.clear()
        for module in self._modules.values():
            if _attachments.get(id(module)) is self:
                del _attachments[id(module)]
                vars(module).pop("_port", None)
                vars(module).pop("_scope", None)

    def _before_model(self, model: nn.Module, args: Any, kwargs: Any) -> None:
        enter_scope(model)
        # What torch.compile returns would be compiled again whenever the interceptor came or went.
        if is_being_compiled() or is_compile_wrapper(model):
            return
        inputs = tensors_in(*args, *kwargs.values())
        self._has_empty_input = bool(inputs) and inputs[0].shape[:1] == (0,)
        if torch.is_grad_enabled():
            self.watch.enter_model(args, kwargs)

    def _after_model(self, model: nn.Module, *call: Any) -> None:
        leave_scope(model)
        if not torch.compiler.is_compiling():
            self.watch.leave(model, call[-1])
        # After an exception the output is None, and older torch gives no keyword arguments.
        if len(call) == 3:
            self._after_forward(model, *call)
        if call[-1] is None and self._has_empty_input:
            self._has_empty_input, error = False, sys.exc_info()[1]
            # The error keeps its class, which the caller may be catching.
            if error is not None and len(error.args) == 1 and isinstance(error.args[0], str):
                error.args = (f"{error.args[0]}\n{_EMPTY_BATCH}",)
