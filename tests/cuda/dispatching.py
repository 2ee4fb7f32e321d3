"""What the dispatch modes of the simulation and of the watch have in common."""

import functools

import torch
from torch._C import DispatchKey
from torch.overrides import enable_reentrant_dispatch
from torch.utils._python_dispatch import TorchDispatchMode

INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_", "_unsafe_index"}
_METADATA = {"_unsafe_view", "is_set_to", "is_same_size", "_has_compatible_shallow_copy_type"}


def tensors_in(value):
    if isinstance(value, torch.Tensor):
        return [value]
    if isinstance(value, dict):
        value = list(value.values())
    return (
        [t for item in value for t in tensors_in(item)] if isinstance(value, list | tuple) else []
    )


@functools.cache
def name_of(op):
    return op._schema.name.partition("::")[2]


@functools.cache
def only_describes(op):
    """Whether the op reads and writes no element."""
    return op.is_view or name_of(op) in _METADATA or torch.Tag.inplace_view in op.tags


@functools.cache
def _is_composite(op):
    has = functools.partial(torch._C._dispatch_has_kernel_for_dispatch_key, op.name())
    return (
        op.namespace == "aten"
        and has(DispatchKey.CompositeImplicitAutograd)
        and not has(DispatchKey.CUDA)
    )


class KernelMode(TorchDispatchMode):
    """Calls `run` for each op that has a kernel, also inside composites and fastdp's own ops."""

    supports_higher_order_operators = True

    def run(self, op, args, kwargs, tensors):
        raise NotImplementedError

    @classmethod
    def ignore_compile_internals(cls):
        """Otherwise `torch.compile` would compile nothing while the mode is on."""
        return True

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        tensors = tensors_in((args, kwargs))
        if torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None:
            return op(*args, **kwargs)
        if types and any(torch._C._dispatch_keys(t).has(DispatchKey.Python) for t in tensors):
            return NotImplemented  # A DTensor, say, first turns it into ops on plain tensors.
        if isinstance(op, torch._ops.HigherOrderOperator):  # A compiled graph's side effect.
            with self:
                return op.py_kernels[DispatchKey.CompositeExplicitAutograd](*args, **kwargs)
        if _is_composite(op):
            with self:
                return op._op_dk(DispatchKey.CompositeImplicitAutograd, *args, **kwargs)
        if op.namespace == "fastdp":
            with self, enable_reentrant_dispatch(), torch._C._AutoDispatchBelowAutograd():
                return op._op_dk(DispatchKey.CompositeExplicitAutograd, *args, **kwargs)
        return self.run(op, args, kwargs, tensors)
