"""Reads the arguments that an autograd node has saved, by their names in torch's schema."""

import functools
import inspect
import re
from collections.abc import Callable, Hashable
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from fastdp._torch_compat import lookup, nodes

# All the settings that may be read, so that `settings_reader` leaves none out.
_SETTINGS = {
    name: f"_saved_{name}"
    for name in (
        *("dim", "dim0", "dim1", "dims", "start", "end", "step", "index", "shifts", "pad"),
        *("normalized_shape", "training"),
    )
}


class PackedError(Exception):
    """Raised for a tensor that a hook has packed. To unpack a checkpoint's reruns its forward."""


def _read(node: Any, attribute: str) -> Any:
    try:
        return getattr(node, attribute)
    except AttributeError:
        raise lookup.refusal(f"{node.name()}.{attribute}") from None


def _signed(value: Any) -> Any:
    """Torch reports a negative integer as unsigned."""
    if isinstance(value, tuple):
        return tuple(map(_signed, value))
    return value - 2**64 if type(value) is int and value >= 2**63 else value


def setting(node: Any, name: str) -> Any:
    """An argument that is not a tensor, such as "dim"."""
    return _signed(_read(node, _SETTINGS[name]))


@functools.cache
def settings_reader(kind: type) -> Callable[[Any], Hashable]:
    """Reads every setting of such a node at once. Not for nodes whose "index" is a tensor."""
    present = [attribute for attribute in _SETTINGS.values() if hasattr(kind, attribute)]
    return attrgetter(*present) if present else type


def reduced_axes(node: Any) -> tuple[int, ...]:
    """The axes of a reduction, which may be negative. None are listed if it is over all."""
    axes = _signed(getattr(node, "_saved_dim", None))
    return (axes,) if isinstance(axes, int) else axes or ()


def tensor(node: Any, name: str) -> Tensor:
    """A saved tensor, such as "index". Raises `PackedError` unless it is at hand."""
    if _read(node, f"_raw_saved_{name}").unpack_hook:
        raise PackedError
    return _read(node, f"_saved_{name}")


def packed_indices(node: Any) -> list[bool]:
    """For `x[...]`, which of its indices a hook has packed."""
    return [bool(index.unpack_hook) for index in _read(node, "_raw_saved_indices")]


def indices(node: Any) -> tuple[Tensor | None, ...]:
    """For `x[...]`, its indices, with None for a whole axis. May raise `PackedError`."""
    if any(packed_indices(node)):
        raise PackedError
    return _read(node, "_saved_indices")


def has_packed_tensors(node: Any) -> bool:
    """Whether a hook has packed what a custom function saved."""
    return any(saved.unpack_hook for saved in getattr(node, "_raw_saved_tensors", ()))


def function_tensors(node: Any) -> list[Tensor]:
    """What a custom function has saved, if that is at hand."""
    if has_packed_tensors(node):
        return []
    return [saved for saved in getattr(node, "saved_tensors", ()) if saved is not None]


def _loss_call(node: Any) -> tuple[Any, dict[str, Any]]:
    """The ATen operator behind the node of a loss function, and what it was called with."""
    name = re.sub("(?<=[a-z1])(?=[A-Z])", "_", nodes.operation(node)).lower()
    operator = lookup.private(f"torch.ops.aten.{name}.default")
    names = [argument.name for argument in operator._schema.arguments]
    return operator, {name: _signed(_read(node, f"_saved_{name}")) for name in names}


def loss_terms(node: Any) -> int:
    """How many terms the node of a loss function reduces."""
    operator, arguments = _loss_call(node)
    on_meta = {k: v.to("meta") if isinstance(v, Tensor) else v for k, v in arguments.items()}
    return operator(*{**on_meta, "reduction": 0}.values()).numel()


def summed_loss(node: Any) -> tuple[Tensor, list[Tensor]]:
    """Computes a loss function again as a sum. Also returns its leaf for each edge of `node`."""
    operator, arguments = _loss_call(node)
    values: list[Any] = [2 if name == "reduction" else value for name, value in arguments.items()]
    values = [value.detach() if isinstance(value, Tensor) else value for value in values]
    leaves = [
        value.requires_grad_(child is not None)
        for value, (child, _) in zip(values, node.next_functions, strict=False)
    ]
    with torch.enable_grad(), torch.autocast(leaves[0].device.type, enabled=False):
        return operator(*values), leaves


def _enclosed(function: Any, name: str) -> Any:
    function = inspect.unwrap(function)
    return function.__closure__[function.__code__.co_freevars.index(name)].cell_contents


def draws_anew(pack_hook: Callable[[Tensor], Any]) -> bool:
    """Whether the hook is a checkpoint's that may draw other random numbers when it reruns."""
    if getattr(pack_hook, "__module__", None) != "torch.utils.checkpoint":
        return False
    try:
        return not _enclosed(_enclosed(pack_hook, "frame").recompute_fn, "preserve_rng_state")
    except (AttributeError, TypeError, ValueError):
        return True
