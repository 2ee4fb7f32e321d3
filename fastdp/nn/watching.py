"""Keeps the interceptor active in the calls of a model's modules that need it, and in no others."""

from collections.abc import Callable
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from fastdp._containers import tensors_in
from fastdp._engine.interception.mode import Interceptor
from fastdp._engine.interception.origins import DATA, WEIGHT, mark_data, origin
from fastdp._engine.interception.scope import innermost_scope
from fastdp._torch_compat.modules import own_children, own_parameters
from fastdp._torch_compat.runtime import (
    is_being_compiled,
    is_in_backward,
    pop_mode,
    push_mode,
    without_torch_function,
)
from fastdp.nn.layers import DPLayer

# Puts a hook before and one after each call of a module.
Bracket = Callable[[nn.Module, Callable[..., None], Callable[..., None]], list[RemovableHandle]]
_is_trainable = attrgetter("requires_grad")


def enter_scope(module: nn.Module) -> None:
    """Has a compiled call of the module intercepted, if it needs that."""
    scope = vars(module).get("_scope")
    if scope is not None and is_being_compiled():
        push_mode(scope)


def leave_scope(module: nn.Module) -> None:
    scope = vars(module).get("_scope")
    if scope is not None and innermost_scope() is scope:
        pop_mode()


def _has_loose_weights(module: nn.Module) -> bool:
    """Whether a trainable parameter within it lies outside the DP layers."""
    others = (one for one in module.modules() if getattr(one, "_port", None) is None)
    held = (parameter for one in others for parameter in own_parameters(one).values())
    return any(parameter is not None and parameter.requires_grad for parameter in held)


class Watch:
    """Switches the interceptor on and off around the calls of one model's modules.

    At first it is on throughout. After a step that went well, `narrow` suspends it in the quiet
    modules (see `module_calls`), which may be the whole model. A weight that one of those then uses
    outside a DP layer gets an ordinary gradient, which its guard refuses.
    """

    def __init__(self, model: nn.Module, interceptor: Interceptor, bracket: Bracket) -> None:
        self._model, self._interceptor, self._bracket = model, interceptor, bracket
        self._calls = interceptor.calls
        self._hooks: dict[nn.Module, list[RemovableHandle]] = {}
        self._quiet: set[nn.Module] = set()
        # The parameters that no narrowing has seen trainable, and the ids of the others.
        self._frozen: list[Tensor] = []
        self._trained: set[int] = set()
        # The values of `model.training` that a narrowing has seen.
        self._modes: set[bool] = set()
        self._calls.is_learning = False
        self.widen()

    @property
    def is_everywhere(self) -> bool:
        return not self._quiet

    @property
    def is_learning(self) -> bool:
        return self._calls.is_learning

    def widen(self) -> None:
        """Has all of the model's torch calls watched from its next forward on."""
        if self._calls.is_learning:
            return
        self._calls.is_learning, self._quiet, self._frozen = True, set(), []
        self._calls.is_outdated = False
        self._calls.seen.clear()
        for module in self._model.modules():
            plain = isinstance(module, DPLayer) and not own_children(module)
            # TorchScript takes no hooks. Its parameters' guards refuse it if it trains.
            if module is self._model or plain or isinstance(module, torch.jit.ScriptModule):
                continue
            if module not in self._hooks and next(module.parameters(), None) is not None:
                self._hooks[module] = self._bracket(module, self._before, self._after)

    def narrow(self) -> None:
        """Leaves out the modules that the steps so far have shown to be quiet."""
        calls, model = self._calls, self._model
        # A checkpoint must run the same way twice, and in backward all of it is intercepted.
        if self._interceptor.needed_in_backward:
            return
        calls.is_learning = False
        self._modes.add(model.training)
        self._trained.update(id(one) for one in model.parameters() if one.requires_grad)
        self._frozen = [one for one in model.parameters() if id(one) not in self._trained]
        if not (self._interceptor.needed or _has_loose_weights(model)):
            self._quiet = {model}
            self.remove()
            return
        calls.note_constants([*model.buffers(), *self._frozen])
        self._quiet = {
            one for one in calls.seen - calls.needy - {model} if not _has_loose_weights(one)
        }
        inner = {one for outer in self._quiet for one in outer.modules() if one is not outer}
        for module in (inner - calls.needy) & self._hooks.keys():
            for hook in self._hooks.pop(module):
                hook.remove()

    def remove(self) -> None:
        self._restart()
        while self._hooks:
            for hook in self._hooks.popitem()[1]:
                hook.remove()

    def enter_model(self, args: Any, kwargs: Any) -> None:
        # KeyboardInterrupt ends a call without its hooks.
        self._restart()
        self._widen_if_outdated()
        if self._model in self._quiet:
            return
        self._interceptor.note_inputs([*args, *kwargs.values()])
        call = self._calls.open(self._model)
        if not self._interceptor.is_active:
            push_mode(self._interceptor)
            call.activated = True

    def leave(self, module: nn.Module, output: Any) -> None:
        if (call := self._calls.close(module)) is None:
            return
        if call.suspended:
            for tensor in tensors_in(output):
                if not isinstance(tensor, nn.Parameter):
                    mark_data(tensor)
            push_mode(self._interceptor)
        elif self._interceptor.is_active:
            if self._calls.is_learning:
                self._learn_from_output(module, output)
            if call.activated:
                pop_mode()

    def _widen_if_outdated(self) -> None:
        interceptor, model = self._interceptor, self._model
        if (
            self._calls.is_outdated
            or interceptor.needed_in_backward
            or (interceptor.needed and model in self._quiet)
            or model.training not in self._modes
            or any(map(_is_trainable, self._frozen))
        ):
            self.widen()

    def _restart(self) -> None:
        if self._calls.restart() and self._interceptor.is_active:
            pop_mode()

    def _origins(self, *values: Any) -> set[str]:
        channel = self._interceptor.sites.channel
        with without_torch_function():
            return {origin(tensor, channel) for tensor in tensors_in(*values)}

    def _before(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        enter_scope(module)
        if is_being_compiled():
            return
        interceptor, call = self._interceptor, self._calls.open(module)
        if call.caller is None and torch.is_grad_enabled() and not is_in_backward():
            self._widen_if_outdated()
        if module in self._quiet and module not in self._calls.needy:
            origins = self._origins(*args, *kwargs.values())
            if WEIGHT not in origins:
                if DATA in origins and interceptor.is_innermost:
                    pop_mode()
                    call.suspended = True
                self._calls.has_gap |= not interceptor.is_active
                return
        if torch.is_grad_enabled() and not interceptor.is_active:
            # What a checkpoint runs again in backward has had its marks since the forward.
            if not (is_in_backward() or call.is_within_suspended):
                interceptor.note_inputs([*args, *kwargs.values()])
            push_mode(interceptor)
            call.activated = True

    def _after(self, module: nn.Module, *call: Any) -> None:
        leave_scope(module)
        if not torch.compiler.is_compiling():
            self.leave(module, call[-1])

    def _learn_from_output(self, module: nn.Module, output: Any) -> None:
        self._calls.seen.add(module)
        if self._origins(output) - {DATA}:
            self._calls.needy.add(module)
            self._calls.note_need()  # Or it would be called with nothing marked.
        with without_torch_function():
            self._calls.note_held(tensors_in(output))
