"""Routes a plain `loss.backward()` to the clipper.

A model's outputs are marked by a subclass that passes to whatever is computed from them, so only
the loss function pays for it, and the clipper sees the whole graph before any of it has run.
"""

import dataclasses
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from fastdp.clipping.reductions import refusal


@dataclasses.dataclass(frozen=True, eq=False)
class ForwardCall:
    """`backward` takes the loss and all the calls behind it, and says whether it clipped."""

    samples: int | None
    backward: Callable[[Tensor, frozenset["ForwardCall"], dict[str, Any]], bool]


def tensors_in(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, list | tuple):
        for item in value:
            yield from tensors_in(item)
    elif isinstance(value, Mapping):
        yield from tensors_in(list(value.values()))
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        yield from tensors_in([getattr(value, f.name, None) for f in dataclasses.fields(value)])


def mark(value: Any, calls: frozenset[ForwardCall]) -> None:
    """Changes the class of the tensors themselves: their graph and their containers stay."""
    with torch._C.DisableTorchFunctionSubclass():
        for tensor in tensors_in(value):
            if type(tensor) in (Tensor, ModelOutput) and tensor.grad_fn is not None:
                tensor.__class__ = ModelOutput
                tensor.__dict__["_calls"] = calls


def _backward(loss: Tensor, options: dict[str, Any]) -> bool:
    calls = loss.__dict__["_calls"]
    return any(call.backward(loss, calls, options) for call in calls)


class ModelOutput(Tensor):
    """A tensor that was computed from the output of a model with a clipper."""

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        with torch._C.DisableTorchFunctionSubclass():
            if torch.compiler.is_compiling():
                return func(*args, **kwargs)
            if func is Tensor.backward or func is torch.autograd.backward:
                loss, *others = tensors_in(args[0])
                if others:
                    raise refusal("it is several tensors")
                return None if _backward(loss, kwargs) else func(*args, **kwargs)
            result = func(*args, **kwargs)
            changed = args[0] if func is Tensor.__setitem__ else result
            if isinstance(changed, Tensor | tuple | list) and not isinstance(changed, torch.Size):
                marked = [t for t in tensors_in((args, kwargs)) if isinstance(t, ModelOutput)]
                mark(changed, frozenset().union(*(t.__dict__["_calls"] for t in marked)))
            return result

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return super().__repr__().replace(type(self).__name__, "tensor", 1)

    def __format__(self, format_spec: str) -> str:
        return format(self.detach(), format_spec) if format_spec or not self.dim() else repr(self)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.detach().requires_grad_(self.requires_grad).__reduce_ex__(protocol)
