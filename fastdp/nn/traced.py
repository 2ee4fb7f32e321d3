"""Interception under `torch.compile`, where no graph can be read and no chain pulled back.

So each sample gets its own copy of a parameter at the point where it is broadcast, and what was
computed from the parameter until then is computed again from the copies. Anything else reaches the
parameter's guard, which refuses it.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from fastdp.clipping import rules
from fastdp.clipping.compiled import Port, run_compiled_site
from fastdp.clipping.site import sites_are_made

# Makes `[n, *weight.shape]`, by way of a site, given n.
Copies = Callable[[int], Tensor]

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


def note(weight: Tensor, copies: Copies | None) -> None:
    weight._fastdp_copies = copies  # type: ignore[attr-defined]


class TracedInterceptor(TorchFunctionMode):
    """For the calls of one module: its own parameters, and the lookups of its embeddings."""

    def __init__(self, port: Port) -> None:
        super().__init__()
        self.port = port

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of the module has no clipper."""
        return type(None), ()

    def _name(self, value: Any) -> str | None:
        if isinstance(value, nn.Parameter):
            for name, parameter in self.port.layer._parameters.items():
                if value is parameter:
                    return name
        return None

    def _copies(self, value: Any) -> Copies | None:
        if not isinstance(value, Tensor) or not value.requires_grad:
            return None
        name = self._name(value)
        if name is not None:
            rule, port = rules.CopiesRule(), self.port
            return lambda n: run_compiled_site(
                port, rule, value.detach().new_empty(n, 0), value, None, names=(name, "")
            )
        return getattr(value, "_fastdp_copies", None)

    def _linear(self, x: Tensor, weight: Any, bias: Any, transposed: bool) -> Tensor | None:
        names = self._name(weight), "" if bias is None else self._name(bias)
        if names[0] is None or names[1] is None or weight.dim() != 2 or x.dim() < 2:
            return None
        if bias is not None and bias.shape != (weight.shape[int(transposed)],):
            return None
        if not (weight.requires_grad or (bias is not None and bias.requires_grad)):
            return None
        rule = rules.LinearRule(transposed)
        return run_compiled_site(self.port, rule, x, weight, bias, names=(names[0], names[1]))

    def _broadcast(self, weight: Tensor, copies: Copies, shape: torch.Size) -> Tensor:
        if weight.dim() == len(shape) and weight.shape[0] != 1:
            return weight
        own = weight.shape[1:] if weight.dim() == len(shape) else weight.shape
        made = copies(shape[0])
        if not isinstance(weight, nn.Parameter):
            # A write through a view, or by assignment, is not seen while tracing.
            same = torch.isclose(made.detach()[:1], weight.detach(), 2e-2, 1e-6, equal_nan=True)
            torch._assert_async(same.all(), _WRITTEN)
        return made.reshape(shape[0], *[1] * (len(shape) - 1 - len(own)), *own)

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is Tensor.unflatten:  # It calls `super()`, which torch 2.11 cannot trace here.
            func = torch.unflatten
        if not torch.compiler.is_compiling() or not sites_are_made():
            return func(*args, **kwargs)
        name, result = getattr(func, "__name__", ""), None
        if (
            (name in _WRITES or kwargs.get("inplace"))
            and args
            and hasattr(args[0], "_fastdp_copies")
        ):
            note(args[0], None)
        if name == "addmm" and len(args) == 3 and not kwargs:
            result = self._linear(args[1], args[2], args[0], True)
        elif name in ("matmul", "__matmul__", "mm", "linear") and len(args) > 1 and not kwargs:
            bias = args[2] if len(args) > 2 else None
            result = self._linear(args[0], args[1], bias, name != "linear")
        elif name in _ELEMENTWISE or name in _IN_PLACE or name in _RESHAPES or name == "expand":
            result = self._with_weights(func, name, args, kwargs)
        return func(*args, **kwargs) if result is None else result

    def _with_weights(self, func: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        places = [i for i, value in enumerate(args) if isinstance(value, Tensor)]
        found = [(i, self._copies(args[i])) for i in places]
        weights = [(i, copies) for i, copies in found if copies is not None]
        if len(weights) != 1:
            return None
        place, copies = weights[0]
        weight = args[place]

        def call(operand: Tensor) -> Tensor:
            return func(*args[:place], operand, *args[place + 1 :], **kwargs)

        if name == "expand":
            return call(self._broadcast(weight, copies, call(weight.detach()).shape))
        if len(places) == 1 or (name == "to" and place == 0):
            result = call(weight)
            if result is weight:
                return weight
            if name in _RESHAPES:
                note(result, lambda n: copies(n).reshape(n, *result.shape))
            else:
                note(result, lambda n: call(copies(n)))
            return result
        other = args[places[0] if place != places[0] else places[1]]
        if name == "to" or other.dim() < max(weight.dim(), 1):
            return None
        operand = self._broadcast(weight, copies, other.shape)
        # A scalar yields in type promotion, which its copies do not.
        return call(
            operand.to(other.dtype) if weight.dim() == 0 and other.is_floating_point() else operand
        )


def innermost() -> TracedInterceptor | None:
    depth = torch._C._len_torch_function_stack()
    mode = torch._C._get_function_stack_at(depth - 1) if depth else None
    return mode if isinstance(mode, TracedInterceptor) else None
