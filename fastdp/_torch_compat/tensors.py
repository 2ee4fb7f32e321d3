"""Private attributes of tensors, and private functions on them."""

from collections.abc import Callable
from operator import attrgetter, methodcaller
from typing import Any

import torch
from torch import Tensor

from fastdp._torch_compat.lookup import private

# These run for every tensor of a step, and `attrgetter` costs no Python frame.
# The number of in-place changes.
version_of: Callable[[Tensor], int] = attrgetter("_version")
# The tensor that a view is of, or None.
base_of: Callable[[Tensor], Tensor | None] = attrgetter("_base")
# The C++ tensor's address, which changes when `torch.utils.swap_tensors` replaces it.
identity_of: Callable[[Tensor], int] = attrgetter("_cdata")
# What `register_hook` has added, or None.
hooks_of: Callable[[Tensor], dict[int, Any] | None] = attrgetter("_backward_hooks")
is_view: Callable[[Tensor], bool] = methodcaller("_is_view")
# What a `TorchFunctionMode` is called with when `base_of` is.
BASE_QUERY = getattr(private("torch.Tensor._base"), "__get__", None)
# The name of the function behind `F.grouped_mm`. Under another name it would take the slow rule.
GROUPED_MM = "_grouped_mm"

FakeTensor = private("torch._subclasses.fake_tensor.FakeTensor")
assert_async = private("torch._assert_async")
# `torch.broadcast_shapes` for two shapes. That function is written in Python, and slow.
broadcast_shape = private("torch._C._infer_size")
foreach_copy_ = private("torch._foreach_copy_")
foreach_div_ = private("torch._foreach_div_")
tree_flatten = private("torch.utils._pytree.tree_flatten")
tree_unflatten = private("torch.utils._pytree.tree_unflatten")
tree_leaves = private("torch.utils._pytree.tree_leaves")
_OpOverloadPacket = private("torch._ops.OpOverloadPacket")


def reinstall_hooks(tensor: Tensor) -> None:
    """Makes autograd call the tensor's hooks again after `swap_tensors` has left them behind."""
    tensor._backward_hooks = tensor._backward_hooks


def aten_overloads(name: str) -> list[Any]:
    """The overloads of the ATen operator of this name, if there is one."""
    packet = getattr(torch.ops.aten, name, None)
    names = packet.overloads() if isinstance(packet, _OpOverloadPacket) else []  # type: ignore[union-attr]
    return [getattr(packet, overload) for overload in names]
