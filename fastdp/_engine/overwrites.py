"""Undoes what a custom function's backward writes over its saved tensors or its gradients.

Liger's kernels do that to save memory, through raw pointers. Ordinary training never looks at
those tensors again, but a further pass does, and so does a site that holds one of them.
"""

import weakref
from collections.abc import Hashable, Iterable, Sequence
from typing import Any, TypeGuard

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from fastdp._torch_compat import nodes, saved_values

Grads = Sequence[Tensor | None]

# By the class of a node and then by its form: whether such a backward was seen to overwrite.
_seen: weakref.WeakKeyDictionary[type, dict[Hashable, bool]] = weakref.WeakKeyDictionary()


def _form(node: Any) -> Hashable:
    outputs = tuple((output.dtype, output.device) for output in nodes.outputs_of(node))
    return node.needs_input_grad, outputs, saved_values.has_packed_tensors(node)


def _is_writable(tensor: Tensor | None) -> TypeGuard[Tensor]:
    if tensor is None or isinstance(tensor, nn.Parameter) or not tensor.is_floating_point():
        return False
    is_plain = tensor.layout == torch.strided and not (tensor.is_nested or tensor.is_meta)
    return is_plain and (tensor.is_contiguous() or 0 not in tensor.stride())


def _differs(tensor: Tensor, copy: Tensor) -> bool:
    return not bool(((tensor == copy) | (tensor.isnan() & copy.isnan())).all())


class _Shield:
    """Gives one node copies of its gradients, and puts its saved tensors back afterwards."""

    def __init__(self, node: Any, seen: dict[Hashable, bool], form: Hashable) -> None:
        self._node, self._seen, self._form = node, seen, form
        self._saved: list[tuple[Tensor, Tensor]] = []
        self._given: list[tuple[Tensor, Tensor]] = []

    def before(self, grads: Grads) -> Grads:
        saved = filter(_is_writable, saved_values.function_tensors(self._node))
        self._saved = [(tensor.data, tensor.data.clone()) for tensor in saved]
        copies = [grad.clone() if _is_writable(grad) else grad for grad in grads]
        pairs = zip(copies, grads, strict=True)
        self._given = [
            (copy, grad) for copy, grad in pairs if _is_writable(copy) and _is_writable(grad)
        ]
        return tuple(copies)

    def after(self, results: Grads, _: Grads) -> Grads:
        saved, given, self._saved, self._given = self._saved, self._given, [], []
        if not self._seen.get(self._form):
            if not any(_differs(*pair) for pair in (*saved, *given)):
                # Gradients of zero may have been overwritten with zeros.
                if not given or any(grad.any() for _, grad in given):
                    self._seen[self._form] = False
                return results
            self._seen[self._form] = True
        storages = {tensor.untyped_storage().data_ptr() for tensor, _ in saved}
        results = tuple(
            result.clone()
            if _is_writable(result) and result.untyped_storage().data_ptr() in storages
            else result
            for result in results
        )
        for tensor, copy in saved:
            tensor.copy_(copy)
        return results


def shield(opaque: Iterable[Any]) -> list[RemovableHandle]:
    """Hooks the custom functions that overwrite, and those that have not been seen to run yet."""
    hooks: list[RemovableHandle] = []
    for node in opaque:
        if nodes.is_custom_function(node) and not nodes.is_compiled(node):
            seen, form = _seen.setdefault(type(node), {}), _form(node)
            if seen.get(form, True):
                own = _Shield(node, seen, form)
                hooks += node.register_prehook(own.before), node.register_hook(own.after)
    return hooks
