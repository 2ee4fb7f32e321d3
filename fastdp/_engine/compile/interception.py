"""Interception under `torch.compile`, where no graph can be read and no chain pulled back.

So each sample gets its own copy of a parameter at the point where it is broadcast, and what was
computed from the parameter until then is computed again from the copies. Anything else reaches the
parameter's guard, which refuses it.
"""

from typing import Any

import torch
from torch import Tensor, nn

from fastdp._engine.compile.site import run_compiled_site
from fastdp._engine.interception.scope import Copies, set_copies
from fastdp._engine.sites import rules
from fastdp._engine.sites.ports import Port
from fastdp._torch_compat.modules import own_parameters
from fastdp._torch_compat.tensors import assert_async

_ELEMENTWISE = {"add", "sub", "mul", "div", "true_divide", "neg", "exp", "tanh", "sigmoid"}
_ELEMENTWISE |= {
    f"__{side}{name}__" for name in ("add", "sub", "mul", "truediv") for side in ("", "r")
}
_ELEMENTWISE |= {"to", "float", "type", "contiguous"}
_IN_PLACE = {"add_", "mul_", "__iadd__", "__imul__"}
_WRITES = {"__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__", "__ipow__"}
_WRITES |= {name for name in dir(Tensor) if name.endswith("_") and not name.startswith("_")}
_WRITTEN = (
    "fastdp: a tensor that is computed from parameters was changed in place, which torch.compile "
    "hides from it. Compute a new tensor instead."
)
_RESHAPES = {"view", "reshape", "unsqueeze", "squeeze"}


def _name(port: Port, value: Any) -> str | None:
    """The name under which the port's module holds `value`, if that is one of its parameters."""
    if isinstance(value, nn.Parameter):
        for name, parameter in own_parameters(port.layer).items():
            if value is parameter:
                return name
    return None


def _copies(port: Port, value: Any) -> Copies | None:
    """How to give each sample its own copy of `value`, if that is a weight."""
    if not isinstance(value, Tensor) or not value.requires_grad:
        return None
    name = _name(port, value)
    if name is not None:
        rule = rules.CopiesRule()
        return lambda n: run_compiled_site(
            port, rule, value.detach().new_empty(n, 0), value, None, names=(name, "")
        )
    return getattr(value, "fastdp_copies", None)


def _linear(port: Port, x: Tensor, weight: Any, bias: Any, transposed: bool) -> Tensor | None:
    names = _name(port, weight), "" if bias is None else _name(port, bias)
    if names[0] is None or names[1] is None or weight.dim() != 2 or x.dim() < 2:
        return None
    if bias is not None and bias.shape != (weight.shape[int(transposed)],):
        return None
    if not (weight.requires_grad or (bias is not None and bias.requires_grad)):
        return None
    rule = rules.LinearRule(transposed)
    return run_compiled_site(port, rule, x, weight, bias, names=(names[0], names[1]))


def _broadcast(weight: Tensor, copies: Copies, shape: torch.Size) -> Tensor:
    if weight.dim() == len(shape) and weight.shape[0] != 1:
        return weight
    own = weight.shape[1:] if weight.dim() == len(shape) else weight.shape
    made = copies(shape[0])
    if not isinstance(weight, nn.Parameter):
        # A write through a view, or by assignment, is not seen while tracing.
        same = torch.isclose(made.detach()[:1], weight.detach(), 2e-2, 1e-6, equal_nan=True)
        assert_async(same.all(), _WRITTEN)
    return made.reshape(shape[0], *[1] * (len(shape) - 1 - len(own)), *own)


def _with_weights(port: Port, func: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
    """Runs a call that has one weight among its operands. Returns None for any other."""
    places = [i for i, value in enumerate(args) if isinstance(value, Tensor)]
    found = [(i, _copies(port, args[i])) for i in places]
    weights = [(i, copies) for i, copies in found if copies is not None]
    if len(weights) != 1:
        return None
    place, copies = weights[0]
    weight = args[place]

    def call(operand: Tensor) -> Tensor:
        return func(*args[:place], operand, *args[place + 1 :], **kwargs)

    if name == "expand":
        return call(_broadcast(weight, copies, call(weight.detach()).shape))
    if len(places) == 1 or (name == "to" and place == 0):
        result = call(weight)
        if result is weight:
            return weight
        if name in _RESHAPES:
            set_copies(result, lambda n: copies(n).reshape(n, *result.shape))
        else:
            set_copies(result, lambda n: call(copies(n)))
        return result
    other = args[places[0] if place != places[0] else places[1]]
    if name == "to" or other.dim() < max(weight.dim(), 1):
        return None
    operand = _broadcast(weight, copies, other.shape)
    # A scalar yields in type promotion, which its copies do not.
    return call(
        operand.to(other.dtype) if weight.dim() == 0 and other.is_floating_point() else operand
    )


def call_with_sites(port: Port, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Runs a traced call, with sites for the parameters of the port's module."""
    name, result = getattr(func, "__name__", ""), None
    if (name in _WRITES or kwargs.get("inplace")) and args and hasattr(args[0], "fastdp_copies"):
        set_copies(args[0], None)
    if name == "addmm" and len(args) == 3 and not kwargs:
        result = _linear(port, args[1], args[2], args[0], True)
    elif name in ("matmul", "__matmul__", "mm", "linear") and len(args) > 1 and not kwargs:
        bias = args[2] if len(args) > 2 else None
        result = _linear(port, args[0], args[1], bias, name != "linear")
    elif name in _ELEMENTWISE or name in _IN_PLACE or name in _RESHAPES or name == "expand":
        result = _with_weights(port, func, name, args, kwargs)
    return func(*args, **kwargs) if result is None else result
