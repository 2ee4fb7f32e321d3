"""What a clipper knows about each parameter of its model."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from fastdp.clipping import site
from fastdp.errors import FastDPError


class Member(NamedTuple):
    """One place where a model holds a parameter."""

    parameter: Tensor
    module_name: str
    attribute: str
    module: torch.nn.Module | None  # None for an extra parameter.

    @property
    def name(self) -> str:
        return ".".join(filter(None, (self.module_name, self.attribute)))


class Slot:
    """A parameter, with the guard that keeps every ordinary gradient away from its `.grad`."""

    def __init__(self, member: Member, channel: int, route: str | None) -> None:
        self.parameter = member.parameter
        self.name = member.name
        self.layer = member.name if member.module is None else member.module_name
        self.owner = type(member.module).__name__ if member.module is not None else None
        self.is_weight = member.attribute == "weight"
        self.wanted_route = route
        # Whether it has several sites, so that a record from a compiled graph must wait.
        self.shared = False
        # The route that it last took, and the bytes held for each sample.
        self.planned: tuple[str, int] | None = None
        # A frozen parameter takes no hook, yet it may be unfrozen at any time.
        trainable = self.parameter.requires_grad
        self.parameter.requires_grad_(True)
        self.guard = self.parameter.register_hook(_Guard(self.name, id(self.parameter), channel))
        # torch.utils.swap_tensors leaves a parameter's hooks behind; assigning them installs them.
        self.parameter._backward_hooks = self.parameter._backward_hooks
        self.guarded_tensor = self.parameter._cdata
        self.parameter.requires_grad_(trainable)


class _Guard:
    """Autograd calls this whenever it wants the parameter's gradient: with None from a site."""

    # Tells torch.save that it need not warn about dropping this hook.
    __torch_unserializable__ = True

    def __init__(self, name: str, parameter_id: int, channel: int) -> None:
        self.name, self.parameter_id, self.channel = name, parameter_id, channel

    def __call__(self, grad: Tensor | None) -> None:
        if self.channel not in site.receivers:
            raise FastDPError(
                f"A backward pass that fastdp cannot clip reached parameter {self.name!r}. "
                "loss.backward() clips only a loss computed from what the uncompiled model(...) "
                "returned. Use clipper.backward(losses) with one loss per sample, or call "
                "clipper.remove() for ordinary gradients."
            )
        site.receivers[self.channel].arrive(self.parameter_id, grad)


class Slots:
    """The slots of a model's parameters, kept in step with the model."""

    def __init__(self, channel: int, routes: dict[str, str]) -> None:
        self.channel, self._routes = channel, routes
        self._by_id: dict[int, Slot] = {}

    def __iter__(self) -> Iterator[Slot]:
        return iter(self._by_id.values())

    def get(self, tensor: Tensor) -> Slot | None:
        return self._by_id.get(id(tensor))

    def update(self, members: Iterable[Member]) -> list[Slot]:
        """Returns the new slots, whose parameters had no guard until now."""
        current: dict[int, Slot] = {}
        new = []
        for member in members:
            key, route = id(member.parameter), self._routes.get(member.module_name)
            if key in current:
                current[key].shared = True
                current[key].wanted_route = current[key].wanted_route or route
                continue
            slot = self._by_id.get(key)
            if slot is None or slot.guarded_tensor != member.parameter._cdata:
                slot = Slot(member, self.channel, route)
                new.append(slot)
            current[key] = slot
        if new or len(current) < len(self._by_id):
            for slot in set(self) - set(current.values()):
                slot.guard.remove()
        self._by_id = current
        return new
