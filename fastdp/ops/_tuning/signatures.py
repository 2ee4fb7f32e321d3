"""Names each kernel's arguments and their axes, using the reference function's parameters."""

import functools
import inspect
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fastdp._containers import tensors_in
from fastdp.kernels import layer_by_layer, reference

Arguments = dict[str, Any]

WRITTEN = ("out", "outs", "tensors")

# One letter for each leading axis, by the first word of the kernel's name. The axes after those,
# a convolution's pixels or a kept gradient's own, have no name. S is a tied layer's T, or counts
# segments. In a list, only B is the same for every tensor.
_TABLE = {"ids": "BT", "g": "BTd", "factors": "B", "out": "pd", "out_a": "BSd", "out_g": "BSp"}
_AXES = {
    "linear": {"a": "BTd", "g": "BTp", "mask": "pd", "factors": "B", "out": "pd"},
    "segment": {"a": "BTd", "g": "BTp", "order": "B", "bounds": "S", "factors": "B", "out": "Mpd"},
    "grouped": {"activations": "BTd", "output_grads": "BTp", "factors": "B", "outs": "pd"},
    "conv": {"x": "BC", "g": "BP", "factors": "B", "out": "Pc"},
    "embedding": _TABLE,
    "tied": _TABLE | {"out": "Bpd"},
    "row": {"x": "BTd", "g": "BTd", "weight": "d"},
    "group": {"x": "BCT", "g": "BCT", "weight": "C"},
    "kept": {"grads": "B", "factors": "B", "outs": ""},
    "clip": {"squares": "TB"},
    "add": {"tensors": ""},
}


@functools.cache
def _parameters(kernel: str) -> tuple[str, ...]:
    return tuple(inspect.signature(reference.KERNELS[kernel].run).parameters)


def named(kernel: str, args: Sequence[Any]) -> Arguments:
    return dict(zip(_parameters(kernel), args, strict=True))


@functools.cache
def axes(kernel: str) -> dict[str, str]:
    """Maps each tensor parameter of a kernel to the letters that name its axes."""
    return _AXES[kernel.partition("_")[0]]


def must_repeat(kernel: str) -> bool:
    """Whether two calls of the kernel must round alike, so that one backend has to take all."""
    return kernel.endswith("_formed")


def written(arguments: Arguments) -> list[Tensor]:
    return tensors_in([arguments.get(name) for name in WRITTEN])


def adding_to(sums: Any, kernel: str, args: Sequence[Any]) -> tuple[Any, ...] | None:
    """Returns the arguments of the same call with `sums` as its output buffers.

    It returns None if the call takes no buffers, or has them already.
    """
    arguments = named(kernel, args)
    role = next((role for role in WRITTEN if role in arguments and arguments[role] is None), None)
    if role is None or must_repeat(kernel):
        return None
    return tuple((arguments | {role: sums}).values())


def layers(arguments: Arguments) -> list[tuple[Tensor, Tensor]]:
    """Returns each layer's activations and output gradients for a grouped call, or else []."""
    pairs = zip(arguments.get("activations", ()), arguments.get("output_grads", ()), strict=True)
    return list(pairs)


def one_layer_of_each_form(arguments: Arguments) -> Arguments:
    """Leaves out of a grouped call the layers whose shapes and strides another has."""
    if "activations" not in arguments:
        return arguments
    lists = arguments["activations"], arguments["output_grads"], arguments.get("outs") or ()
    chosen = layer_by_layer.places_of_forms(*filter(None, lists))
    return {
        role: [value[i] for i in chosen] if isinstance(value, list | tuple) else value
        for role, value in arguments.items()
    }


def tf32_setting(kernel: str) -> Any:
    """The object whose `fp32_precision` the kernel follows."""
    backends: Any = torch.backends
    return backends.cudnn.conv if kernel.startswith("conv") else backends.cuda.matmul


def allows_tf32(kernel: str) -> bool:
    return tf32_setting(kernel).fp32_precision == "tf32"
