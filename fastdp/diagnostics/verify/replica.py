"""A copy of the user's model, on which every forward pass starts from the same state."""

import contextlib
import random
from collections.abc import Callable, Iterator
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from fastdp._containers import tensors_in
from fastdp._torch_compat.modules import Dropout, convert_tensors, own_buffers, own_parameters
from fastdp.diagnostics.verify.batches import fresh
from fastdp.nn.copies import copy_model

_MATRIX_PRODUCTS = {"linear", "bilinear", "matmul", "mm", "bmm", "addmm", "baddbmm", "einsum"}
_MATRIX_PRODUCTS |= {"tensordot", "multi_head_attention_forward"}


class RandomState:
    """Every global generator that a model may draw from."""

    def __init__(self) -> None:
        self._python, self._numpy = random.getstate(), np.random.get_state()
        self._cpu = torch.get_rng_state()
        self._gpus = torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else []

    def restore(self) -> None:
        random.setstate(self._python)
        np.random.set_state(self._numpy)
        torch.set_rng_state(self._cpu)
        torch.cuda.set_rng_state_all(self._gpus)

    def __eq__(self, other: Any) -> bool:
        return (
            self._python == other._python
            and all(map(np.array_equal, self._numpy, other._numpy))
            and all(map(torch.equal, [self._cpu, *self._gpus], [other._cpu, *other._gpus]))
        )


def same(a: Tensor | None, b: Tensor | None) -> bool:
    if a is None or b is None or a.shape != b.shape or a.dtype != b.dtype:
        return a is b
    a, b = a.to_dense(), b.to_dense()
    return torch.equal(a, b) or bool(((a == b) | (a.isnan() & b.isnan())).all())


def _is_tf32_product(func: Any, result: Tensor) -> bool:
    """Whether a GPU may round the operands of this fp32 result, and of its gradients, to TF32."""
    if not (result.is_cuda and result.requires_grad and result.dtype == torch.float32):
        return False
    name, backends = getattr(func, "__name__", "").strip("_"), cast(Any, torch.backends)
    if name.startswith("conv"):
        return backends.cudnn.conv.fp32_precision == "tf32"
    if name in ("lstm", "gru", "rnn_tanh", "rnn_relu"):
        return backends.cudnn.rnn.fp32_precision == "tf32"
    return name in _MATRIX_PRODUCTS and backends.cuda.matmul.fp32_precision == "tf32"


class _Watch(TorchFunctionMode):
    """Notes the dtypes that a forward pass computes in, and keeps it off the user's parameters."""

    def __init__(self, originals: set[int]) -> None:
        super().__init__()
        self._originals = originals
        self.dtypes: set[torch.dtype] = set()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        first = result[0] if isinstance(result, tuple) and result else result
        if isinstance(first, Tensor) and _is_tf32_product(func, first):
            self.dtypes.add(torch.float16)  # It has as many significant bits.
        if isinstance(result, Tensor) and result.is_floating_point():
            self.dtypes.add(result.dtype)
            if result.requires_grad and self._originals & set(map(id, tensors_in(args, kwargs))):
                raise ValueError(
                    "losses_fn used a parameter of the original model. verify works on copies: "
                    "use the model and the extra parameters that losses_fn is given."
                )
        return result


class Replica:
    """The model and its extra parameters in `dtype`, with the dropout layers switched off."""

    def __init__(
        self,
        model: nn.Module,
        extras: dict[str, Tensor] | list[Tensor] | None,
        losses_fn: Callable[..., Tensor],
        dtype: torch.dtype,
    ) -> None:
        self.dtype, self._losses_fn, self._random = dtype, losses_fn, RandomState()
        if isinstance(extras, dict):
            named = extras
        else:
            named = {f"extra_parameters[{i}]": x for i, x in enumerate(extras or ())}
        self._originals = {id(x) for x in (*model.parameters(), *named.values()) if x.requires_grad}
        copies = {id(x): nn.Parameter(fresh(x, dtype), x.requires_grad) for x in named.values()}
        self.model = copy_model(model, copies)
        convert_tensors(self.model, lambda x: x.to(dtype) if x.is_floating_point() else x)
        for module in self.model.modules():
            _prepare(module, dtype)
        self._extras = {name: copies[id(x)] for name, x in named.items()}
        self.extras: Any = None
        if extras is not None:
            self.extras = self._extras if named is extras else list(self._extras.values())
        names = {x: name for name, x in (*self._extras.items(), *self.model.named_parameters())}
        self.parameters = {name: x for x, name in names.items() if x.requires_grad}
        self._tables = [
            (table, dict(table))
            for module in self.model.modules()
            for table in (own_parameters(module), own_buffers(module))
        ]
        self._saved = {name: (x, x.detach().clone()) for name, x in self._state().items()}

    def _state(self) -> dict[str, Tensor]:
        held = (*self.model.named_parameters(), *self.model.named_buffers())
        return {**self._extras, **dict(held)}

    def written(self) -> dict[str, Tensor]:
        """The parameters and buffers that the last forward pass changed."""
        return {
            name: x.detach().clone()
            for name, x in self._state().items()
            if name not in self._saved or not same(x.detach(), self._saved[name][1])
        }

    def losses(self, batch: Any, watch: _Watch | None = None) -> Tensor:
        for table, entries in self._tables:
            table.clear()
            table.update(entries)
        for tensor, saved in self._saved.values():
            if not same(tensor.detach(), saved):
                tensor.data = saved.clone()
        for parameter in self.parameters.values():
            parameter.grad = None
        self._random.restore()
        extras = () if self.extras is None else (self.extras,)
        batch, default = fresh(batch, self.dtype), torch.get_default_dtype()
        torch.set_default_dtype(self.dtype)
        try:
            with watch or contextlib.nullcontext():
                losses = self._losses_fn(self.model, batch, *extras)
        finally:
            torch.set_default_dtype(default)
        if not isinstance(losses, Tensor):
            raise TypeError(f"losses_fn must return a tensor, not {type(losses).__name__}")
        return losses

    def watched(self, batch: Any) -> tuple[Tensor, torch.dtype]:
        """The losses, and the least precise dtype on the way to them."""
        watch = _Watch(self._originals)
        losses = self.losses(batch, watch)
        return losses.detach(), max({self.dtype, *watch.dtypes}, key=lambda d: torch.finfo(d).eps)

    def drew_random_numbers(self) -> bool:
        return RandomState() != self._random

    def gradients(self, loss: Tensor) -> dict[str, Tensor]:
        """Ordinary autograd. `backward` also works under reentrant checkpointing."""
        if loss.requires_grad:
            loss.backward()
        return self.take_grads()

    def take_grads(self) -> dict[str, Tensor]:
        grads = {}
        for name, x in self.parameters.items():
            grads[name] = torch.zeros_like(x) if x.grad is None else x.grad.to_dense()
            x.grad = None
        return grads

    @contextlib.contextmanager
    def in_eval_mode(self) -> Iterator[None]:
        modes = {module: module.training for module in self.model.modules()}
        self.model.eval()
        try:
            yield
        finally:
            for module, mode in modes.items():
                module.training = mode


def _prepare(module: nn.Module, dtype: torch.dtype) -> None:
    if isinstance(module, Dropout):
        module.p = 0.0
    elif isinstance(module, nn.RNNBase | nn.MultiheadAttention):
        module.dropout = 0.0
    for key, value in vars(module).items():
        if type(value) is Tensor and value.is_floating_point() and not value.requires_grad:
            vars(module)[key] = value.to(dtype)
