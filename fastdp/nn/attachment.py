"""Everything that a clipper adds to a model, so that it can be taken off again."""

import weakref
from collections.abc import Callable
from typing import Any

from torch import nn

from fastdp.clipping.site import Port
from fastdp.nn.inspection import forward_check
from fastdp.nn.layers import DPLayer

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


class Attachment:
    """Takes over from any clipper that already has one of the model's modules."""

    def __init__(
        self,
        model: nn.Module,
        channel: int,
        after_forward: Callable[..., None],
        on_takeover: Callable[[], None],
    ) -> None:
        self._on_takeover = on_takeover
        self._modules = dict(model.named_modules())
        for module in self._modules.values():
            if earlier := _attachments.get(id(module)):
                earlier._on_takeover()
        self._hooks = [model.register_forward_hook(ModuleHook(after_forward), with_kwargs=True)]
        for name, module in self._modules.items():
            if isinstance(module, DPLayer):
                module._port = Port(channel, module)
            if isinstance(module, DPLayer) or module is model:
                _attachments[id(module)] = self
            if check := forward_check(name, module):
                self._hooks.append(module.register_forward_pre_hook(ModuleHook(check)))

    def remove(self) -> None:
        for hook in self._hooks:
            hook.remove()
        for module in self._modules.values():
            if _attachments.get(id(module)) is self:
                del _attachments[id(module)]
                vars(module).pop("_port", None)
