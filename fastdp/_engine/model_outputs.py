"""Routes a plain `loss.backward()` to the clipper.

A model's outputs are marked by a subclass that passes to whatever is computed from them, so only
the loss function pays for it, and the clipper sees the whole graph before any of it has run.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from fastdp._containers import tensors_in
from fastdp._engine.label_broadcast import BroadcastWatch
from fastdp._engine.loss_terms import refusal
from fastdp._engine.scalar_loss import Batch
from fastdp._torch_compat.nodes import creation_order
from fastdp._torch_compat.runtime import without_subclass_functions


@dataclasses.dataclass(eq=False, slots=True)
class ForwardCall:
    """One call of a model with a clipper."""

    batch: Batch
    # Takes the loss and all the calls behind it, and says whether it clipped.
    backward: Callable[[Tensor, frozenset["ForwardCall"], dict[str, Any]], bool]
    # Runs a torch function, with sites for the parameters that the loss uses.
    run: Callable[[Any, Any, dict[str, Any]], Any]
    broadcasts: BroadcastWatch
    last_node: int  # The creation order of the last node that the model made.
    # The nodes where a loss has broadcast samples against samples, by their creation order.
    spread_labels: tuple[int, ...] = ()
    # Whether a scalar loss that follows from it has been added to the clipped sum.
    was_clipped: bool = False


# The outputs that have no graph. An attribute would be pickled with them.
_frozen_outputs = WeakTensorKeyDictionary()


def mark(tensors: list[Tensor], calls: frozenset[ForwardCall]) -> None:
    """Makes each tensor a `ModelOutput` of `calls`, in place, so its graph and containers stay."""
    with without_subclass_functions():
        for tensor in tensors:
            if type(tensor) in (Tensor, ModelOutput) and tensor.grad_fn is not None:
                tensor.__class__ = ModelOutput
                tensor.__dict__["_calls"] = calls


def note_frozen(outputs: list[Tensor], calls: frozenset[ForwardCall]) -> None:
    """Lets `calls_behind` know the outputs of a frozen trunk, to which a loss may add a head."""
    for output in outputs:
        if type(output) is Tensor and output.grad_fn is None:
            _frozen_outputs[output] = calls


def calls_behind(tensor: Tensor) -> frozenset[ForwardCall]:
    """The calls of models that `tensor` was computed from."""
    return vars(tensor).get("_calls") or _frozen_outputs.get(tensor, frozenset())


def _backward(loss: Tensor, options: dict[str, Any]) -> bool:
    calls = calls_behind(loss)
    return any(call.backward(loss, calls, options) for call in calls)


class ModelOutput(Tensor):
    """A tensor that was computed from the output of a model with a clipper."""

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        with without_subclass_functions():
            if torch.compiler.is_compiling():
                return func(*args, **kwargs)
            if func is Tensor.backward or func is torch.autograd.backward:
                loss, *others = tensors_in(args[0])
                if others:
                    raise refusal("it is several tensors")
                return None if _backward(loss, kwargs) else func(*args, **kwargs)
            calls: frozenset[ForwardCall] = frozenset()
            sources = tensors_in(*args, *kwargs.values())
            for source in sources:
                calls = calls.union(source.__dict__.get("_calls", ()))
            if not calls:
                result = func(*args, **kwargs)
            else:
                call = next(iter(calls))
                result, samples = call.run(func, args, kwargs), call.batch.samples or 0
                if sources[1:] and call.broadcasts.spreads_labels(func, sources, result, samples):
                    call.spread_labels += (creation_order(result.grad_fn),)
            mark(tensors_in(args[0] if func is Tensor.__setitem__ else result), calls)
            return result

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return super().__repr__().replace(type(self).__name__, "tensor", 1)

    def __format__(self, format_spec: str) -> str:
        return format(self.detach(), format_spec) if format_spec or not self.dim() else repr(self)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.detach().requires_grad_(self.requires_grad).__reduce_ex__(protocol)
