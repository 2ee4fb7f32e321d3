"""Evaluates the user's own model, not a copy, with as little rounding and chance as it allows."""

import contextlib
import copy
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from fastdp._containers import tensors_in
from fastdp._engine.model_outputs import ModelOutput
from fastdp._engine.sites import contract
from fastdp._torch_compat.fsdp import sharded_modules
from fastdp._torch_compat.modules import Dropout
from fastdp._torch_compat.tensors import version_of
from fastdp.diagnostics.verify.company import Outcome, gradients_of
from fastdp.kernels.reference.precision import in_full_precision, widen
from fastdp.kernels.tensor_cores import HALVES

_TOLERANCE, _TOLERANCE_IN_16_BITS = 1e-4, 0.1
# Beyond this, gradients in float32 and without checkpointing may not fit where training does.
_MOST_PARAMETERS = 2**28
# Buffers up to this size are put back if they are written to, as counters and metrics are.
_MOST_RESTORED = 2**16


class _NotingHalves(TorchFunctionMode):
    """Notes whether any call returns 16 bits."""

    has_rounded = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        self.has_rounded |= any(tensor.dtype in HALVES for tensor in tensors_in(result))
        return result


class _InFloat32(TorchFunctionMode):
    """Runs each call without autocast, on float32 copies of its 16-bit arguments.

    The parameters whose ids are in `stand_ins` are replaced, so no gradient reaches their guards.
    """

    def __init__(self, device: torch.device, stand_ins: dict[int, Tensor]) -> None:
        super().__init__()
        self._device, self._stand_ins, self.has_rounded = device.type, stand_ins, False

    def _widened(self, value: Any) -> Any:
        if type(value) in (list, tuple):
            return type(value)(map(self._widened, value))
        if type(value) in (Tensor, ModelOutput, nn.Parameter):
            value = self._stand_ins.get(id(value), value)
            return value.float() if value.dtype in HALVES else value
        return torch.float32 if isinstance(value, torch.dtype) and value in HALVES else value

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        writes = name.endswith("_") and (name[-2] != "_" or name in ("__set__", "__setitem__"))
        if name == "__get__":
            return func(*args, **kwargs)
        if name in ("half", "bfloat16"):
            func = Tensor.float
        args = (*args[:1], *self._widened(args[1:])) if writes else self._widened(args)
        with torch.autocast(self._device, enabled=False):
            result = func(*args, **{key: self._widened(value) for key, value in kwargs.items()})
        self.has_rounded |= any(tensor.dtype in HALVES for tensor in tensors_in(result))
        return result


@contextlib.contextmanager
def _left_as_it_was(model: nn.Module) -> Iterator[None]:
    """Undoes what the block does to the modules' attributes, their containers and small tensors."""
    tables = [vars(module) for module in model.modules()]
    held = [value for table in tables for value in table.values()]
    containers = [(one, copy.copy(one)) for one in (*tables, *held) if type(one) in (dict, list)]
    tensors = [one for one in (*held, *model.buffers()) if type(one) is Tensor]
    small = [x for x in tensors if x.numel() <= _MOST_RESTORED and not x.is_inference()]
    copies = [(tensor, version_of(tensor), tensor.detach().clone()) for tensor in small]
    try:
        yield
    finally:
        for container, contents in containers:
            container.clear()
            (container.update if isinstance(container, dict) else container.extend)(contents)
        for tensor, version, values in copies:
            if version_of(tensor) != version:
                tensor.data.copy_(values)


@contextlib.contextmanager
def without_dropout(model: nn.Module, *, in_eval_mode: bool) -> Iterator[None]:
    """Switches the dropout layers off, or else all training behaviour, and the clipper."""
    with contextlib.ExitStack() as restore:
        restore.enter_context(contract.suspended())
        for module in model.modules():
            if isinstance(module, nn.RNNBase | nn.MultiheadAttention):
                # cuDNN has no backward for an RNN in eval mode.
                restore.callback(setattr, module, "dropout", module.dropout)
                module.dropout = 0.0
            elif in_eval_mode or isinstance(module, Dropout):
                restore.callback(setattr, module, "training", module.training)
                module.training = False
        # The fast path writes zeros where training has padding.
        fast_path = torch.backends.mha.get_fastpath_enabled()
        restore.callback(torch.backends.mha.set_fastpath_enabled, fast_path)
        torch.backends.mha.set_fastpath_enabled(False)
        restore.enter_context(torch.compiler.set_stance("force_eager"))
        yield


class InPlace:
    """An `Evaluate` for a model as it trains. It leaves `.grad` alone.

    `losses_fn(batch, rows)` returns one loss for each record, or their sum.
    """

    def __init__(
        self, model: nn.Module, losses_fn: Callable[[Any, int], Tensor], *, with_grads: bool
    ) -> None:
        self._model, self._losses_fn, parameters = model, losses_fn, list(model.parameters())
        self._is_sharded = bool(sharded_modules(model))
        with_grads &= not self._is_sharded
        with_grads &= sum(parameter.numel() for parameter in parameters) <= _MOST_PARAMETERS
        self._stand_ins = {
            id(one): widen(one.detach()).requires_grad_()
            for one in parameters
            if one.requires_grad and with_grads
        }
        self._first = parameters[0]

    def __call__(self, batch: Any, rows: int) -> Outcome:
        if self._is_sharded:
            # FSDP swaps the modules' parameters, and its collectives must keep their dtypes.
            with torch.no_grad(), _NotingHalves() as mode:
                losses = in_full_precision(lambda _: self._losses_fn(batch, rows))(self._first)
            return Outcome(losses, [], _TOLERANCE_IN_16_BITS if mode.has_rounded else _TOLERANCE)
        try:
            with _left_as_it_was(self._model):
                return in_full_precision(lambda _: self._widely(batch, rows))(self._first)
        except Exception:
            # Some kernels, such as FlashAttention's, take 16 bits only.
            with _left_as_it_was(self._model), torch.no_grad():
                return Outcome(self._losses_fn(batch, rows), [], _TOLERANCE_IN_16_BITS)

    def _widely(self, batch: Any, rows: int) -> Outcome:
        with torch.set_grad_enabled(bool(self._stand_ins)):
            with _InFloat32(self._first.device, self._stand_ins) as mode:
                losses = self._losses_fn(batch, rows)
            is_exact = bool(self._stand_ins) and not mode.has_rounded
            grads = gradients_of(losses, [*self._stand_ins.values()]) if is_exact else []
        tolerance = _TOLERANCE_IN_16_BITS if mode.has_rounded else _TOLERANCE
        return Outcome(losses.detach(), grads, tolerance)
