"""Copies a model, so that the original is left as it is."""

import copy
from typing import Any, TypeVar

from torch import Tensor, nn

from fastdp._torch_compat.modules import own_buffers

Model = TypeVar("Model", bound=nn.Module)


def copy_model(model: Model, replacements: dict[int, Any] | None = None) -> Model:
    """A deep copy without the clipper. `replacements` gives stand-ins by the id of an object."""
    memo = dict(replacements or {})
    for module in model.modules():
        # deepcopy refuses a lazy buffer, and a computed tensor such as `weight_norm`'s weight.
        for value in (*vars(module).values(), *own_buffers(module).values()):
            if isinstance(value, nn.UninitializedBuffer):
                place: dict[str, Any] = {"device": value.device, "dtype": value.dtype}
                memo[id(value)] = nn.UninitializedBuffer(**place)
            elif isinstance(value, Tensor) and not value.is_leaf:
                memo[id(value)] = value.detach().clone()
    return copy.deepcopy(model, memo)
