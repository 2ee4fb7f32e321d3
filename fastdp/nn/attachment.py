"""Everything that a clipper adds to a model, so that it can be taken off again."""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from fastdp.clipping.compiled import Port, compiled_channels
from fastdp.nn import traced
from fastdp.nn.inspection import forward_check
from fastdp.nn.interception import Interceptor
from fastdp.nn.layers import DPLayer, Embedding

# A module answers to one clipper. The hooks on the model keep an attachment alive.
_attachments: weakref.WeakValueDictionary[int, "Attachment"] = weakref.WeakValueDictionary()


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
    def __init__(self, layer: nn.Module, interceptor: Interceptor) -> None:
        super().__init__(interceptor.sites.channel, layer)
        self.interceptor = interceptor


def _is_being_compiled() -> bool:
    """Also between the graphs of a model that has graph breaks."""
    return torch.compiler.is_compiling() or bool(
        torch._C._dynamo.eval_frame.get_eval_frame_callback()
    )


def _needs_scope(module: nn.Module) -> bool:
    """Whether a compiled call of it must be intercepted."""
    loose = any(parameter is not None for parameter in module._parameters.values())
    tables = any(isinstance(child, Embedding) for child in module.children())
    return not isinstance(module, DPLayer) and (loose or tables)


def _enter_scope(module: nn.Module) -> None:
    scope = getattr(module, "_scope", None)
    if scope is not None and _is_being_compiled():
        torch._C._push_on_torch_function_stack(scope)


def _leave_scope(module: nn.Module) -> None:
    scope = getattr(module, "_scope", None)
    if scope is not None and traced.innermost() is scope:
        torch._C._pop_torch_function_stack()


class Attachment:
    """Takes over from any clipper that already has one of the model's modules.

    While it is awake, the interceptor is active from the outermost call of any module to its end.
    It falls asleep once a step has shown that the DP layers do all the work.
    """

    def __init__(
        self,
        model: nn.Module,
        channel: int,
        after_forward: Callable[..., None],
        on_takeover: Callable[[], None],
    ) -> None:
        self._model, self._on_takeover = model, on_takeover
        self._modules = dict(model.named_modules())
        for module in self._modules.values():
            if earlier := _attachments.get(id(module)):
                earlier._on_takeover()
        self.interceptor = Interceptor(channel)
        self._after_forward = after_forward
        self._hooks = self._bracket(model, self._before_model, self._after_model)
        for name, module in self._modules.items():
            if isinstance(module, DPLayer):
                module._port = LayerPort(module, self.interceptor)
            if scoped := _needs_scope(module):
                vars(module)["_scope"] = traced.TracedInterceptor(Port(channel, module))
            if isinstance(module, DPLayer) or scoped or module is model:
                _attachments[id(module)] = self
            if check := forward_check(name, module):
                self._hooks.append(module.register_forward_pre_hook(ModuleHook(check)))
        self._awake = False
        self._watching: list[RemovableHandle] = []
        # The module whose call activated the interceptor.
        self._outermost: nn.Module | None = None
        # Frozen parameters outside DP layers, which may be unfrozen while it sleeps.
        self._loose: list[Tensor] = []
        self.wake()

    def wake(self) -> None:
        if self._awake:
            return
        self._awake = True
        for module in self._model.modules():
            plain = isinstance(module, DPLayer) and not module._modules
            if (
                module is not self._model
                and not plain
                and next(module.parameters(), None) is not None
            ):
                self._watching += self._bracket(module, self._before, self._after)

    def rest(self) -> None:
        """For after a step that went well."""
        if (
            not self._awake
            or self.interceptor.needed
            or self.interceptor.sites.channel in compiled_channels
        ):
            return
        self._loose = [
            parameter
            for module in self._model.modules()
            if getattr(module, "_port", None) is None
            for parameter in module.parameters(recurse=False)
        ]
        if not any(parameter.requires_grad for parameter in self._loose):
            self._sleep()

    def remove(self) -> None:
        self._sleep()
        for hook in self._hooks:
            hook.remove()
        for module in self._modules.values():
            if _attachments.get(id(module)) is self:
                del _attachments[id(module)]
                vars(module).pop("_port", None)
                vars(module).pop("_scope", None)

    def _sleep(self) -> None:
        self._deactivate()
        for hook in self._watching:
            hook.remove()
        self._awake, self._watching = False, []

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
        if _is_being_compiled() or not torch.is_grad_enabled() or hasattr(model, "_orig_mod"):
            return
        if self.interceptor.needed or any([parameter.requires_grad for parameter in self._loose]):
            self.wake()
        if self._awake:
            self.interceptor.note_inputs([*args, *kwargs.values()])
            if not self.interceptor.is_active:
                self.interceptor.__enter__()
                self._outermost = model
            elif self._outermost is not None:
                # It was left active by a call that KeyboardInterrupt ended without hooks.
                self._outermost = model

    def _before(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        _enter_scope(module)
        if _is_being_compiled() or not torch.is_grad_enabled() or self.interceptor.is_active:
            return
        # What a checkpoint runs again in backward has had its marks since the forward.
        if torch._C._current_graph_task_id() == -1:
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
        # After an exception it is not given the keyword arguments.
        if len(call) == 3:
            self._after_forward(model, *call)
