"""Turns a model's torch layers into DP layers, and back."""

from typing import TypeVar

from torch import nn

from fastdp import nn as dp
from fastdp.nn.layers import DPLayer

Model = TypeVar("Model", bound=nn.Module)

_DP_LAYERS = {getattr(nn, name): getattr(dp, name) for name in dp.__all__}
# By name, since importing Transformers takes seconds.
_CONV1D = "transformers.pytorch_utils", "Conv1D"


def check_model(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")


def convert(model: Model) -> Model:
    """Makes each `nn.Linear`, `nn.Conv2d` and so on its `fastdp.nn` subclass, in place.

    The `Conv1D` of Transformers gets such a subclass too. The modules and their parameters stay the
    same objects, so `state_dict` keys, hooks, `isinstance` results and outputs do not change.
    Subclasses of those layers are left alone, since they may compute something else. Returns
    `model`.

    Raises:
        TypeError: If `model` is not a module.

    Example:
        >>> model = fastdp.convert(nn.Sequential(nn.Linear(4, 2)))
        >>> type(model[0]) is fastdp.nn.Linear
        True
    """
    check_model(model)
    for module in model.modules():
        if type(module) in _DP_LAYERS:
            module.__class__ = _DP_LAYERS[type(module)]
        elif (type(module).__module__, type(module).__name__) == _CONV1D:
            from fastdp.nn.transformers_layers import Conv1D

            module.__class__ = Conv1D
    return model


def stock_class(module: nn.Module) -> type:
    """The class that `convert` has taken the module from, or else its own."""
    kind = type(module)
    is_converted = issubclass(kind, DPLayer) and kind.__module__.startswith("fastdp.nn.")
    return kind.__bases__[-1] if is_converted else kind


def unconvert(model: nn.Module) -> None:
    """Undoes `convert`, for each layer that has no clipper."""
    for module in model.modules():
        if isinstance(module, DPLayer) and vars(module).get("_port") is None:
            module.__class__ = stock_class(module)
