"""Private attributes and base classes of `torch.nn`.

The accessors are plain functions, since `torch.compile` traces some of them.
"""

from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from operator import attrgetter
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn

from fastdp._torch_compat.lookup import private

if TYPE_CHECKING:
    from torch.nn.modules.batchnorm import _BatchNorm as BatchNorm
    from torch.nn.modules.conv import _ConvNd as Conv
    from torch.nn.modules.dropout import _DropoutNd as Dropout
    from torch.nn.modules.instancenorm import _InstanceNorm as InstanceNorm
else:
    BatchNorm = private("torch.nn.modules.batchnorm._BatchNorm")
    Conv = private("torch.nn.modules.conv._ConvNd")
    Dropout = private("torch.nn.modules.dropout._DropoutNd")
    InstanceNorm = private("torch.nn.modules.instancenorm._InstanceNorm")

__all__ = ["BatchNorm", "Conv", "Dropout", "InstanceNorm"]


def own_parameters(module: nn.Module) -> dict[str, Any]:
    """The module's own table of parameters, in which a value may be None."""
    return module._parameters


def own_buffers(module: nn.Module) -> dict[str, Any]:
    return module._buffers


def own_children(module: nn.Module) -> dict[str, Any]:
    return module._modules


# `own_parameters` and `own_children` for a walk over a whole model, with no Python frame.
parameter_table, child_table = attrgetter("_parameters"), attrgetter("_modules")


def convert_tensors(module: nn.Module, convert: Callable[[Tensor], Tensor]) -> None:
    """Converts every parameter and buffer as `to` does, even if the model overrides `to`."""
    module._apply(convert)


def copy_hooks(source: nn.Module, target: nn.Module) -> None:
    """Gives `target` the forward and backward hooks of `source`."""
    for key, hooks in vars(source).items():
        if key.startswith(("_forward_", "_backward_")) or key == "_is_full_backward_hook":
            setattr(target, key, hooks)


def is_compile_wrapper(module: nn.Module) -> bool:
    """Whether it is what `torch.compile(model)` returns."""
    return hasattr(module, "_orig_mod")


def pad_widths(conv: Conv) -> Sequence[int]:
    """A convolution's padding in the form that `F.pad` takes."""
    return conv._reversed_padding_repeated_twice


def unbatched_axes(norm: InstanceNorm) -> int:
    """The number of axes of an input that has no batch axis."""
    return norm._get_no_batch_dim()


def check_input_axes(norm: BatchNorm | InstanceNorm, x: Tensor) -> None:
    """Raises the layer's `ValueError` if `x` has the wrong number of axes."""
    norm._check_input_dim(x)


def state_within(state: Mapping[str, Any], child: str) -> Mapping[str, Any]:
    """A `state_dict` as that of its one `child`, with the versions of its modules."""
    inner: Any = OrderedDict((key.removeprefix(f"{child}."), item) for key, item in state.items())
    inner._metadata = {
        key.removeprefix(child).removeprefix("."): value
        for key, value in getattr(state, "_metadata", {}).items()
        if key
    }
    return inner
