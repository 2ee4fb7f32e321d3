"""Clip functions: from squared norms to factors that keep every sample within the bound."""

import math
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fastdp import ops
from fastdp._engine.parameters import Member, Slot
from fastdp.errors import FastDPError
from fastdp.ops.checks import positive

FLAT, PER_LAYER, AUTOMATIC, ADAPTIVE = KINDS = ("flat", "per_layer", "automatic", "adaptive")
# The γ of automatic clipping, as in Bu et al. (NeurIPS 2023).
_STABILITY = 0.01

Bounds = float | Sequence[float] | Mapping[str, float]


class Group(NamedTuple):
    """Parameters that are clipped together, to `share` times the bound."""

    name: Hashable
    share: float


WHOLE = Group(None, 1.0)


def _named_bounds(bounds: Bounds, trainable: list[str]) -> dict[str, float] | None:
    """The bounds by the name of a module or parameter, or None if there is just one number."""
    if isinstance(bounds, Tensor) and bounds.dim() == 1:
        bounds = bounds.tolist()
    if isinstance(bounds, list | tuple):
        if len(bounds) != len(trainable):
            raise ValueError(
                f"max_grad_norm has {len(bounds)} bounds for {len(trainable)} trainable parameters"
            )
        bounds = dict(zip(trainable, bounds, strict=True))
    if not isinstance(bounds, Mapping):
        return None
    return {name: positive(f"max_grad_norm[{name!r}]", one) for name, one in bounds.items()}


def _owner(names: Iterable[str], parameter: str) -> str | None:
    """The longest of `names` that is the parameter or a module around it."""
    around = [name for name in names if name in ("", parameter) or parameter.startswith(f"{name}.")]
    return max(around, key=len, default=None)


class ClipFunction:
    """Turns squared norms into clip factors, for one of `KINDS`.

    `bound` is the most that one sample adds over all parameters. `scale` is the loss scale.
    """

    def __init__(self, kind: str, bounds: Bounds, scale: float, members: list[Member]) -> None:
        self.kind, self.scale = kind, scale
        # A tied parameter goes by its first name.
        first = {id(member.parameter): member for member in reversed(members)}
        members = [member for member in members if first[id(member.parameter)] is member]
        trainable = [member.name for member in members if member.parameter.requires_grad]
        named = _named_bounds(bounds, trainable)
        # The groups by name, unless each layer has an equal share.
        self._named: dict[str, Group] | None = None
        if named is None:
            self.bound = positive("max_grad_norm", bounds)  # type: ignore[arg-type]
            return
        if kind != PER_LAYER:
            raise ValueError('max_grad_norm has several bounds, which needs clipping="per_layer"')
        self.bound = positive("max_grad_norm", math.hypot(*named.values()))
        self._named = {name: Group(name, one / self.bound) for name, one in named.items()}
        owners = {member.name: _owner(named, member.name) for member in members}
        for name in named.keys() - owners.values():
            raise ValueError(f"max_grad_norm names {name!r}, which holds no parameter of its own")
        for name in trainable:
            if owners[name] is None:
                raise ValueError(f"max_grad_norm has no bound for parameter {name!r}")

    def groups(self, slots: Iterable[Slot]) -> dict[Slot, Group]:
        """Gives each trainable parameter its group. The squared shares add up to one at most."""
        trainable = [slot for slot in slots if slot.parameter.requires_grad]
        if self._named is None:
            share = len({slot.layer for slot in trainable} or {0}) ** -0.5
            return {slot: Group(slot.layer, share) for slot in trainable}
        groups = {}
        for slot in trainable:
            if (owner := _owner(self._named, slot.name)) is None:
                raise FastDPError(
                    f"Parameter {slot.name!r} has become trainable, but max_grad_norm has no "
                    "bound for it. Make a new Clipper."
                )
            groups[slot] = self._named[owner]
        return groups

    def factors(self, squares: Tensor, group: Group = WHOLE) -> tuple[Tensor, Tensor]:
        """Returns the factors `[B]` for the scaled gradients and the true norms, from `[N,B]`."""
        bound, scale = self.bound * group.share, self.scale
        factors, norms = ops.clip_factors(squares, bound * scale)
        if self.kind == AUTOMATIC:
            if bound * max(scale, 1 / _STABILITY) > torch.finfo(norms.dtype).max:
                raise ValueError(f"max_grad_norm is {bound:g}, too large for automatic clipping")
            factors = torch.where(factors > 0, bound * scale / (norms + _STABILITY * scale), 0)
        return (factors, norms) if scale == 1 else (factors / scale, norms / scale)
