"""Connects a layer to its clipper, in a form that a compiled graph can carry."""

import itertools
import weakref
from typing import Any

import torch
from torch import Tensor

_new_number = itertools.count().__next__
_ports: weakref.WeakValueDictionary[int, "Port"] = weakref.WeakValueDictionary()


class Port:
    """Names one layer and the channel of its clipper.

    A compiled graph may copy a parameter, and would be recompiled for every constant that differs
    between layers. So it names the layer by `key`, a tensor that is one of its inputs.
    """

    def __init__(self, channel: int, layer: torch.nn.Module) -> None:
        self.channel, self.layer, number = channel, layer, _new_number()
        self.key = torch.tensor([number], device="cpu")
        # Whether a compiled graph has delivered a sample grad through it.
        self.was_compiled = False
        _ports[number] = self

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickles as None, since a copy of the layer has other parameters and no clipper."""
        return type(None), ()


def port_of(key: Tensor) -> Port | None:
    """The port with this key, unless its clipper is gone."""
    return _ports.get(int(key))
