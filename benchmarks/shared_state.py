"""Lets several methods train copies of a model that hold its weights and AdamW's moments once."""

import copy
import weakref
from typing import Any

import torch
from torch import nn


class SharedState:
    def __init__(self, model: nn.Module) -> None:
        self._model = model
        # By the address of a weight. The first optimizer that steps fills them in.
        self._moments: dict[int, dict[str, Any]] = {p.data_ptr(): {} for p in model.parameters()}
        self._twins: weakref.WeakSet[nn.Module] = weakref.WeakSet()

    def twin(self) -> nn.Module:
        """A copy with its own modules, parameters and gradients, over the same weights."""
        aliases = {id(p): nn.Parameter(p.data, p.requires_grad) for p in self._model.parameters()}
        twin = copy.deepcopy(self._model, aliases)
        self._twins.add(twin)
        return twin

    def lend_moments(self, optimizer: torch.optim.Optimizer) -> None:
        for group in optimizer.param_groups:
            for parameter in group["params"]:
                if parameter.data_ptr() in self._moments:
                    optimizer.state[parameter] = self._moments[parameter.data_ptr()]

    def drop_gradients(self) -> None:
        for twin in self._twins:
            twin.zero_grad()

    def bytes_used_by(self, twin: nn.Module) -> int:
        """Of the shared weights and moments. A method may have replaced some by its own."""
        return sum(
            tensor.nbytes
            for parameter in twin.parameters()
            if parameter.data_ptr() in self._moments
            for tensor in (parameter, *self._moments[parameter.data_ptr()].values())
        )
