"""Watches a model's torch calls, and makes a site wherever a weight meets anything else."""

import contextlib
import functools
import inspect
import types
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from fastdp._containers import tensors_in
from fastdp._engine import input_marks
from fastdp._engine.interception import (
    broadcast_functions,
    layer_functions,
    recurrent_functions,
    slow_rule,
)
from fastdp._engine.interception.module_calls import ModuleCalls
from fastdp._engine.interception.origins import (
    CONSTANT,
    DATA,
    WEIGHT,
    is_marked_data,
    is_marked_weight,
    mark_data,
    mark_inputs,
    mark_weight,
    origin,
)
from fastdp._engine.interception.site_factory import Sites, is_checkpointed, outside_checkpoints
from fastdp._engine.model_outputs import ModelOutput
from fastdp._engine.sites.contract import sites_are_made
from fastdp._torch_compat.runtime import active_modes, mode_at, mode_count, without_torch_function
from fastdp._torch_compat.tensors import BASE_QUERY, base_of
from fastdp.errors import FastDPError

Function = Callable[..., Any]

# These give no tensor, and are most of what a model calls.
_PROPERTIES = ("shape", "dtype", "device", "ndim", "requires_grad", "grad_fn")
_QUERIES = {getattr(Tensor, name).__get__ for name in _PROPERTIES} | {BASE_QUERY}
_QUERIES |= {Tensor.size, Tensor.dim, Tensor.numel, Tensor.stride, Tensor.is_contiguous}
_QUERIES |= {Tensor.__len__, Tensor.is_floating_point, Tensor.__hash__, Tensor.item}
# Any further tensor only lends its shape, dtype or device.
_FIRST_COUNTS = {"to", "type_as", "view_as", "reshape_as", "expand_as"}


@functools.cache
def _name(func: Function) -> str:
    """The name of one of torch's built-in functions. Any other function has an empty one."""
    own = isinstance(
        func, types.BuiltinFunctionType | types.MethodDescriptorType | types.WrapperDescriptorType
    )
    module = getattr(func, "__module__", None) or "torch"
    return func.__name__ if own and module.startswith("torch") else ""


def _is_one_integer(index: Any) -> bool:
    return (
        isinstance(index, Tensor) and index.dim() == 0 and index.dtype in (torch.int32, torch.int64)
    )


def _sources(name: str, args: Any, kwargs: dict[str, Any]) -> list[Tensor]:
    """The tensors whose values go into the result."""
    if name in _FIRST_COUNTS:
        return [args[0]]
    if name.startswith("new") or name.endswith("_like"):
        return tensors_in(*args[1:])
    return tensors_in(*args, *kwargs.values()) if kwargs else tensors_in(*args)


def _with_origin(wanted: str, tensors: list[Tensor], origins: list[str]) -> list[Tensor]:
    return [tensor for tensor, found in zip(tensors, origins, strict=True) if found == wanted]


def _takes_batch_statistics(args: Any, kwargs: dict[str, Any]) -> bool:
    return bool(args[5] if len(args) > 5 else kwargs.get("training"))


def _takes_in_raw_data(name: str, args: Any, kwargs: dict[str, Any]) -> bool:
    """Whether the call makes a tensor of arrays or lists, which may be the model's input."""
    if name in ("tensor", "as_tensor", "asarray"):
        return bool(args) and not isinstance(args[0], int | float | Tensor)
    # No mode sees `from_numpy` or `torch.LongTensor`, but the first leaves a borrowed storage.
    borrowed = [
        mark_data(tensor)
        for tensor in _sources(name, args, kwargs)
        if type(tensor) is Tensor and tensor.layout == torch.strided and not tensor.requires_grad
        if not tensor.untyped_storage().resizable()
    ]
    return bool(borrowed)


@functools.cache
def _opened(func: Function) -> Function | None:
    """A copy of one of torch's Python functions that runs its body, without handing over again."""
    checks = ("has_torch_function", "has_torch_function_unary", "has_torch_function_variadic")
    if type(func) is not types.FunctionType or not any(
        check in func.__code__.co_names and check in func.__globals__ for check in checks
    ):
        return None
    scope = func.__globals__ | dict.fromkeys(checks, lambda *_: False)
    copy = types.FunctionType(func.__code__, scope, None, func.__defaults__, func.__closure__)
    copy.__kwdefaults__ = func.__kwdefaults__
    return copy


@functools.cache
def _takes(rule: Function, positional: int, keywords: tuple[str, ...]) -> bool:
    try:
        inspect.signature(rule).bind(*range(positional), **dict.fromkeys(keywords))
    except TypeError:
        return False
    return True


def _fits(rule: Function, *args: Any, **kwargs: Any) -> bool:
    """Whether `rule` takes these arguments."""
    return _takes(rule, len(args), tuple(kwargs))


class Interceptor(TorchFunctionMode):
    """Runs each torch call, with sites if a weight takes part, and marks the results' origins."""

    def __init__(self, channel: int) -> None:
        super().__init__()
        self.sites = Sites(channel)
        self.calls = ModuleCalls()
        # Whether it has seen a weight at all, and whether under a checkpoint.
        self.needed = self.needed_in_backward = False
        # Whether the model was given arrays, lists or text, to make tensors of.
        self.raw_inputs = False
        # The Python functions whose bodies it is running.
        self._open: set[Function] = set()

    @property
    def is_active(self) -> bool:
        return mode_count() > 0 and self in active_modes()

    @property
    def is_innermost(self) -> bool:
        return (depth := mode_count()) > 0 and mode_at(depth - 1) is self

    def __torch_function__(
        self, func: Function, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if torch.compiler.is_compiling() or func in _QUERIES:
            return func(*args, **(kwargs or {}))
        return self.run(func, args, kwargs or {})

    def note_need(self) -> None:
        self.needed = True
        self.calls.note_need()

    def takes_data(self, layer: torch.nn.Module, tensor: Tensor) -> bool:
        """Whether a DP layer's input is data. If not, its output is a weight to be followed."""
        raw = self.raw_inputs and _takes_in_raw_data("", [tensor], {})
        if not (raw or self.sites.is_data(tensor)):
            if not tensor.requires_grad:
                self.calls.check_constants(layer, [tensor])
            self.note_need()
            return False
        if self.calls.is_learning:
            self.calls.note_used([tensor])
        return True

    def note_inputs(self, inputs: Any) -> None:
        """Marks the arguments of a call of the model as sample data."""
        with without_torch_function():
            self.raw_inputs = mark_inputs(inputs, self.sites.channel)

    def run_in_loss(self, func: Function, args: Any, kwargs: dict[str, Any]) -> Any:
        """Runs a call on the model's outputs, by way of `run` only if a weight may take part."""
        for tensor in tensors_in(*args, *kwargs.values()):
            if tensor.requires_grad and (
                type(tensor) is not ModelOutput or is_marked_weight(tensor)
            ):
                return self.run(func, args, kwargs)
        return func(*args, **kwargs)

    def run(self, func: Function, args: Any, kwargs: dict[str, Any]) -> Any:
        name, channel = _name(func), self.sites.channel
        if name == "__getitem__" and _is_one_integer(args[1]) and self.sites.is_weight(args[0]):
            # As an expert is picked: the result is still a weight, whatever chose it.
            args = (args[0], int(args[1]))
        if name == "requires_grad_" and is_marked_data(args[0]) and not args[0].requires_grad:
            # Transformers does this to its embeddings' output, for checkpointing.
            input_marks.mark_activation(args[0])
            self.note_need()
        sources = _sources(name, args, kwargs)
        origins = [origin(tensor, channel) for tensor in sources]
        on_data = DATA in origins
        if on_data and self.calls.is_learning:
            self.calls.note_used(_with_origin(DATA, sources, origins))
        if self.raw_inputs and not on_data:
            on_data = _takes_in_raw_data(name, args, kwargs)
        if on_data and (func is torch.batch_norm or func is torch.nn.functional.batch_norm):
            self.calls.note_need()  # Its arguments may change.
            if _takes_batch_statistics(args, kwargs):
                raise FastDPError(
                    "BatchNorm (training=True) normalises with the statistics of the batch, which "
                    "mixes samples. Use GroupNorm, or running statistics that stay as they are."
                )
        if WEIGHT in origins and sites_are_made():
            if CONSTANT in origins and not on_data:
                leaves = [id(one) for one in _with_origin(WEIGHT, sources, origins) if one.is_leaf]
                self.calls.check_constants(
                    (func, *leaves), _with_origin(CONSTANT, sources, origins)
                )
            self.note_need()
            self.needed_in_backward |= is_checkpointed()
            with contextlib.nullcontext() if on_data else outside_checkpoints():
                result = self._with_sites(func, name, on_data, args, kwargs)
            if not on_data:
                for tensor in tensors_in(result):
                    if origin(tensor, channel) != DATA:
                        mark_weight(tensor, channel)
        else:
            result = func(*args, **kwargs)
            if not (on_data or self.calls.is_learning):
                self.calls.note_constants(tensors_in(result), sources)
        if on_data:
            self._mark_results(name, args, kwargs, result)
        return result

    def _mark_results(self, name: str, args: Any, kwargs: dict[str, Any], result: Any) -> None:
        written = tensors_in(args[0] if name == "__setitem__" else result)
        if name == "__setitem__" or (args and result is args[0] and name.endswith("_")):
            if (base := base_of(args[0])) is not None:
                mark_data(base)
                written.append(base)
        elif not isinstance(result, Tensor):
            # A function such as `broadcast_tensors` may return a weight as it was.
            written = [one for one in written if one.grad_fn or not one.requires_grad]
        for tensor in written:
            if not isinstance(tensor, torch.nn.Parameter):
                mark_data(tensor)
        if self.calls.is_learning:
            self.calls.note_held(written)

    def _with_sites(
        self, func: Function, name: str, on_data: bool, args: Any, kwargs: dict[str, Any]
    ) -> Any:
        """Runs a call that involves a weight by its rule, or else by the slow rule."""
        sites, result = self.sites, NotImplemented
        if func is Tensor.register_hook and args[0].grad_fn is not None:
            raise FastDPError(
                "A hook was put on a tensor that is computed from parameters alone. It would never "
                "see a gradient, since fastdp computes none for weights. Remove the hook."
            )
        if any(tensor.is_complex() for tensor in tensors_in(*args, *kwargs.values())):
            # Sample grads are real, but the slow rule and a chain can carry anything.
            return slow_rule.run(sites, func, args, kwargs) if on_data else func(*args, **kwargs)
        rule = layer_functions.PYTHON_FUNCTIONS.get(func) or layer_functions.FUNCTIONS.get(name)
        if rule is not None:
            if _fits(rule, sites, *args, **kwargs):
                with self:
                    result = rule(sites, *args, **kwargs)
        elif name in recurrent_functions.FUNCTIONS:
            if on_data:
                result = recurrent_functions.FUNCTIONS[name](sites, *args, **kwargs)
        elif name in broadcast_functions.FUNCTIONS or broadcast_functions.broadcasts_all(name):
            rule = broadcast_functions.FUNCTIONS.get(name, broadcast_functions.pointwise)
            if "out" not in kwargs and _fits(rule, sites, func, *args, **kwargs):
                result = rule(sites, func, *args, **kwargs)
        elif func not in self._open and (opened := _opened(func)):
            # A method such as `unflatten` calls its built-in namesake, which comes here as itself.
            self._open.add(func)
            try:
                with self:
                    return opened(*args, **kwargs)
            finally:
                self._open.discard(func)
        if result is not NotImplemented:
            return result
        if not on_data:
            return func(*args, **kwargs)
        return slow_rule.run(sites, func, args, kwargs)
