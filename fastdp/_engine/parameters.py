"""The model's parameters, each with a guard that keeps ordinary gradients out of its `.grad`."""

import weakref
from collections.abc import Iterable, Iterator
from operator import attrgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from fastdp._engine.sites import contract
from fastdp._torch_compat.distributed import local_shard, sharded_like
from fastdp._torch_compat.tensors import identity_of, reinstall_hooks, version_of
from fastdp.errors import FastDPError


class Member(NamedTuple):
    """One place where a model holds a parameter."""

    parameter: Tensor
    module_name: str
    attribute: str
    module: torch.nn.Module | None  # None for an extra parameter.
    # The `DTensor` that the optimizer holds, if `parameter` is what FSDP gathers from it.
    stored: Tensor | None = None

    @property
    def name(self) -> str:
        return ".".join(filter(None, (self.module_name, self.attribute)))


class GradStamp:
    """Recognises a gradient for as long as it is the same tensor and has not been written to."""

    def __init__(self, grad: Tensor) -> None:
        self._grad, self._version = weakref.ref(grad), version_of(grad)

    def matches(self, grad: Tensor | None) -> bool:
        return grad is not None and self._grad() is grad and self._version == version_of(grad)


class Slot:
    """What a clipper knows about one parameter. Making it puts the guard on the parameter."""

    def __init__(self, member: Member, channel: int, route: str | None) -> None:
        # Autograd sees `parameter`, and the optimizer `stored`. They differ only if it is sharded.
        self.parameter = member.parameter
        self.stored = member.parameter if member.stored is None else member.stored
        self.name = member.name
        self.layer = member.name if member.module is None else member.module_name
        self.owner = type(member.module) if member.module is not None else None
        self.wanted_route = route
        # Whether it has several sites, so that a sample grad from a compiled graph must wait.
        self.shared = False
        # Its last route, the bytes held for each sample, and how its sites' layouts were known.
        self.planned: tuple[str, int, str] | None = None
        self.guards = [_guarded(self.parameter, self.name, channel)]
        self.guarded_tensor = identity_of(self.parameter)

    def _set_grad(self, grad: Tensor) -> None:
        self.stored.grad = grad

    # The part of the parameter that this rank holds, and its gradient. A step reads each several
    # times for every parameter, and `attrgetter` costs no Python frame.
    local: Any = property(attrgetter("stored"))
    grad: Any = property(attrgetter("stored.grad"), _set_grad)

    def is_cleared(self) -> bool:
        """Whether the gradient is None or all zero. It waits for the device."""
        grad = self.grad
        return grad is None or not grad.to_dense().any()


class ShardedSlot(Slot):
    """A parameter under FSDP2. `parameter` has memory only while its layers run, and no `.grad`."""

    stored: Any

    def __init__(self, member: Member, channel: int, route: str | None) -> None:
        super().__init__(member, channel, route)
        self.guards.append(_guarded(self.stored, self.name, channel))
        self.axis: int = self.stored.placements[-1].dim

    @property
    def local(self) -> Tensor:
        return local_shard(self.stored)

    @property
    def grad(self) -> Tensor | None:
        grad = self.stored.grad
        return None if grad is None else local_shard(grad)

    @grad.setter
    def grad(self, grad: Tensor) -> None:
        self.stored.grad = sharded_like(grad, self.stored)


def _guarded(parameter: Tensor, name: str, channel: int) -> RemovableHandle:
    # A frozen parameter takes no hook, yet it may be unfrozen at any time.
    trainable = parameter.requires_grad
    parameter.requires_grad_(True)
    guard = parameter.register_hook(_Guard(name, id(parameter), channel))
    reinstall_hooks(parameter)
    parameter.requires_grad_(trainable)
    return guard


class _Guard:
    """A hook that refuses any backward pass but the clipper's, to which it reports.

    Autograd calls it after all uses of the parameter. If they were all sites, `grad` is None.
    """

    # Tells torch.save that it need not warn about dropping this hook.
    __torch_unserializable__ = True

    def __init__(self, name: str, parameter_id: int, channel: int) -> None:
        self.name, self.parameter_id, self.channel = name, parameter_id, channel

    def __call__(self, grad: Tensor | None) -> None:
        if self.channel not in contract.receivers:
            raise FastDPError(
                f"A backward pass that fastdp cannot clip reached parameter {self.name!r}. "
                "loss.backward() clips only a loss computed from what the uncompiled model(...) "
                "returned. Use clipper.backward(losses) with one loss per sample, which under a "
                "PrivacyEngine is optimizer.clipper.backward(losses), or call clipper.remove() for "
                "ordinary gradients."
            )
        contract.receivers[self.channel].arrive(self.parameter_id, grad)


class Slots:
    """The slots of a model's parameters, kept in step with the model."""

    def __init__(self, channel: int, routes: dict[str, str]) -> None:
        self.channel, self._routes = channel, routes
        self._by_id: dict[int, Slot] = {}

    def __iter__(self) -> Iterator[Slot]:
        return iter(self._by_id.values())

    def get(self, tensor: Tensor) -> Slot | None:
        return self._by_id.get(id(tensor))

    def of(self, tensors: Iterable[Tensor]) -> dict[int, Slot]:
        """The slots of those of `tensors` that have one, by the tensor's id."""
        by_id = self._by_id
        return {key: by_id[key] for key in map(id, tensors) if key in by_id}

    def update(self, members: Iterable[Member]) -> list[Slot]:
        """Follows the model's present `members`. Returns the new slots, unguarded until now."""
        current: dict[int, Slot] = {}
        new = []
        for member in members:
            key, route = id(member.parameter), self._routes.get(member.module_name)
            if key in current:
                current[key].shared = True
                current[key].wanted_route = current[key].wanted_route or route
                continue
            slot = self._by_id.get(key)
            if (
                slot is None
                or slot.guarded_tensor != identity_of(member.parameter)
                or (member.stored is not None and member.stored is not slot.stored)
            ):
                slot = (Slot if member.stored is None else ShardedSlot)(member, self.channel, route)
                new.append(slot)
            current[key] = slot
        if new or len(current) < len(self._by_id):
            for slot in set(self) - set(current.values()):
                for guard in slot.guards:
                    guard.remove()
        self._by_id = current
        return new
