"""Everything that a clipper adds to a model, so that it can be taken off again."""

import sys
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from fastdp._containers import tensors_in
from fastdp._engine.interception.mode import Interceptor
from fastdp._engine.interception.scope import CompiledScope, innermost_scope
from fastdp._engine.sites.ports import Port
from fastdp._torch_compat.modules import is_compile_wrapper, own_children, own_parameters
from fastdp._torch_compat.runtime import is_being_compiled, is_in_backward, pop_mode, push_mode
from fastdp.nn.inspection import forward_check
from fastdp.nn.layers import DPLayer, Embedding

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


def _enter_scope(module: nn.Module) -> None:
    scope = getattr(module, "_scope", None)
    if scope is not None and is_being_compiled():
        push_mode(scope)


def _leave_scope(module: nn.Module) -> None:
    scope = getattr(module, "_scope", None)
    if scope is not None and innermost_scope() is scope:
        pop_mode()


class Attachment:
    """The ports and hooks of one clipper on its model. It takes over from any earlier clipper.

    While `is_intercepting`, the interceptor is active from the outermost call of any module to the
    end of that call. It is turned off once a step has shown that the DP layers do all the work.
    """

    def __init__(
        self,
        model: nn.Module,
        channel: int,
        after_forward: Callable[..., None],
        on_takeover: Callable[[], None],
    ) -> None:
        self._model, self.on_takeover = model, on_takeover
        self._modules = dict(model.named_modules())
        for module in self._modules.values():
            if earlier := _attachments.get(id(module)):
                earlier.on_takeover()
        self.interceptor = Interceptor(channel)
        self._after_forward = after_forward
        self._ports: list[Port] = []
        self._hooks = self._bracket(model, self._before_model, self._after_model)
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
        self.is_intercepting = False
        self._watching: list[RemovableHandle] = []
        # The module whose call activated the interceptor.
        self._outermost: nn.Module | None = None
        # Frozen parameters outside DP layers, which may be unfrozen while interception is off.
        self._loose: list[Tensor] = []
        self._has_empty_input = False
        self.start_intercepting()

    @property
    def was_compiled(self) -> bool:
        """Whether a compiled graph of the model has run backward."""
        return any(port.was_compiled for port in self._ports)

    def start_intercepting(self) -> None:
        """Has the model's torch calls watched from its next forward on."""
        if self.is_intercepting:
            return
        self.is_intercepting = True
        for module in self._model.modules():
            plain = isinstance(module, DPLayer) and not own_children(module)
            # TorchScript takes no hooks. Its parameters' guards refuse it if it trains.
            if module is self._model or plain or isinstance(module, torch.jit.ScriptModule):
                continue
            if next(module.parameters(), None) is not None:
                self._watching += self._bracket(module, self._before, self._after)

    def stop_intercepting_if_idle(self) -> None:
        """Turns interception off if the last step, which went well, used only DP layers."""
        if not self.is_intercepting or self.interceptor.needed or self.was_compiled:
            return
        self._loose = [
            parameter
            for module in self._model.modules()
            if getattr(module, "_port", None) is None
            for parameter in module.parameters(recurse=False)
        ]
        if not any(parameter.requires_grad for parameter in self._loose):
            self._stop_intercepting()

    def remove(self) -> None:
        self._stop_intercepting()
        for hook in self._hooks:
            hook.remove()
        self._ports.clear()
        for module in self._modules.values():
            if _attachments.get(id(module)) is self:
                del _attachments[id(module)]
                vars(module).pop("_port", None)
                vars(module).pop("_scope", None)

    def _stop_intercepting(self) -> None:
        self._deactivate()
        for hook in self._watching:
            hook.remove()
        self.is_intercepting, self._watching = False, []

    @staticmethod
    def _bracket(
        module: nn.Module, before: Callable[..., None], after: Callable[..., None]
    ) -> list[RemovableHandle]:
        return [
            module.register_forward_pre_hook(ModuleHook(before), with_kwargs=True, prepend=True),
            module.register_forward_hook(ModuleHook(after), with_kwargs=True, always_call=True),
        ]

    def _before_model(self, model: nn.Module, args: Any, kwargs: Any) -> None:
        _enter_scope(model)
        # What torch.compile returns would be compiled again whenever the interceptor came or went.
        if is_being_compiled() or is_compile_wrapper(model):
            return
        inputs = tensors_in(*args, *kwargs.values())
        self._has_empty_input = bool(inputs) and inputs[0].shape[:1] == (0,)
        if not torch.is_grad_enabled():
            return
        if self.interceptor.needed or any([parameter.requires_grad for parameter in self._loose]):
            self.start_intercepting()
        if self.is_intercepting:
            self.interceptor.note_inputs([*args, *kwargs.values()])
            if not self.interceptor.is_active:
                self.interceptor.__enter__()
                self._outermost = model
            elif self._outermost is not None:
                # It was left active by a call that KeyboardInterrupt ended without hooks.
                self._outermost = model

    def _before(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        _enter_scope(module)
        if is_being_compiled() or not torch.is_grad_enabled() or self.interceptor.is_active:
            return
        # What a checkpoint runs again in backward has had its marks since the forward.
        if not is_in_backward():
            self.interceptor.note_inputs([*args, *kwargs.values()])
        self.interceptor.__enter__()
        self._outermost = module

    def _after(self, module: nn.Module, *_: Any) -> None:
        _leave_scope(module)
        if not torch.compiler.is_compiling() and module is self._outermost:
            self._deactivate()

    def _deactivate(self) -> None:
        if self._outermost is not None and self.interceptor.is_active:
            self.interceptor.__exit__(None, None, None)
        self._outermost = None

    def _after_model(self, model: nn.Module, *call: Any) -> None:
        self._after(model)
        # After an exception the output is None, and older torch gives no keyword arguments.
        if len(call) == 3:
            self._after_forward(model, *call)
        if call[-1] is None and self._has_empty_input:
            self._has_empty_input, error = False, sys.exc_info()[1]
            # The error keeps its class, which the caller may be catching.
            if error is not None and len(error.args) == 1 and isinstance(error.args[0], str):
                error.args = (f"{error.args[0]}\n{_EMPTY_BATCH}",)
