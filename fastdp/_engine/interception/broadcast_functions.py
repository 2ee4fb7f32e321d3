"""Torch's functions that broadcast or copy an operand, with an expansion site in front of it.

Each takes `sites`, the function and its arguments, and returns `NotImplemented` for a form that it
does not cover.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fastdp._containers import tensors_in
from fastdp._engine.graph import behind, inputs_until_sites
from fastdp._engine.interception.site_factory import Sites
from fastdp._engine.sample_grads.derived import is_pointwise
from fastdp._torch_compat.nodes import LEAF
from fastdp._torch_compat.tensors import broadcast_shape

Function = Callable[..., Any]
_ALSO_POINTWISE = {"where", "masked_fill", "broadcast_tensors", "multiply", "divide", "subtract"}
_ALSO_POINTWISE |= {"copy", "true_divide", "__rsub__", "__rpow__", "__ipow__", "__idiv__"}


def _widened(sites: Sites, value: Any, shape: Sequence[int], on_data: bool) -> Any:
    """Expands a weight to `shape` by a site. Beside data it gets one even if it has the shape."""
    if not sites.is_weight(value) or (value.shape == shape and not on_data):
        return value
    # A scalar is the result for a batch of one, with its axis squeezed away.
    return sites.expand(value, shape, on_data) if shape else sites.expand(value, (1,), on_data)[0]


def broadcasts_all(name: str) -> bool:
    stem = name if name.startswith("__") else name.removesuffix("_")
    return stem in _ALSO_POINTWISE or is_pointwise(stem)


def pointwise(sites: Sites, func: Function, *args: Any, **kwargs: Any) -> Any:
    tensors = tensors_in(*args, *kwargs.values())
    shape = functools.reduce(broadcast_shape, [tensor.shape for tensor in tensors])
    on_data = any(map(sites.is_data, tensors))
    floats = [tensor for tensor in tensors if tensor.dim() and tensor.is_floating_point()]
    name = func.__name__
    target = args[0] if name.endswith("_") and not name.startswith("__r") else None

    def operand(value: Any) -> Any:
        if value is target:
            return value
        if sites.is_weight(value) and not value.dim() and floats:
            # A scalar yields in type promotion and may be on the CPU, which an expanded one is not.
            like = max(floats, key=lambda tensor: tensor.itemsize)
            value = value.to(like.device, like.dtype)
        return _widened(sites, value, shape, on_data)

    if name.startswith("masked_fill") and sites.is_weight(fill := kwargs.get("value", args[-1])):
        mask = args[1] if len(args) > 1 else kwargs["mask"]
        filled = torch.where(mask, operand(fill), operand(args[0]))
        return filled if target is None else target.copy_(filled)
    operands = [list(map(operand, a)) if isinstance(a, list | tuple) else operand(a) for a in args]
    return func(*operands, **{key: operand(value) for key, value in kwargs.items()})


def expand(sites: Sites, func: Function, weight: Tensor, *args: Any, **kwargs: Any) -> Any:
    if not sites.is_weight(weight):
        return NotImplemented
    return sites.expand(weight, func(weight.detach(), *args, **kwargs).shape, False)


def repeat(sites: Sites, func: Function, weight: Tensor, *args: Any, **kwargs: Any) -> Any:
    shape = func(weight.detach().to("meta"), *args, **kwargs).shape
    if not shape.numel() or not shape:
        return NotImplemented
    sizes = (1,) * (len(shape) - weight.dim()) + weight.shape
    spread = weight.reshape([n for size in sizes for n in (1, size)])
    copies = [n for size, full in zip(sizes, shape, strict=True) for n in (full // size, size)]
    return (
        sites.expand(spread, copies, False).clone(memory_format=torch.contiguous_format).view(shape)
    )


def repeat_interleave(
    sites: Sites, func: Function, input: Tensor, repeats: Any, dim: int | None = None, **_: Any
) -> Any:
    if not isinstance(repeats, int) or dim is None:
        return NotImplemented
    axis = dim % input.dim()
    shape = (*input.shape[: axis + 1], repeats, *input.shape[axis + 1 :])
    copies = sites.expand(input.unsqueeze(axis + 1), shape, False)
    return copies.clone(memory_format=torch.contiguous_format).flatten(axis, axis + 1)


def concatenate(sites: Sites, func: Function, tensors: Any, *args: Any, **kwargs: Any) -> Any:
    if not any(map(sites.is_data, tensors)):
        return NotImplemented
    return func([_widened(sites, one, one.shape, True) for one in tensors], *args, **kwargs)


def assign(sites: Sites, func: Function, target: Tensor, index: Any, value: Any) -> Any:
    """`target[index] = value`, for slices."""
    items = index if isinstance(index, tuple) else (index,)
    if not all(item is None or item is ... or isinstance(item, int | slice) for item in items):
        return NotImplemented
    shape = target.detach()[index].shape
    if sites.is_weight(value):
        value = value.reshape(value.shape[max(value.dim() - len(shape), 0) :])
    return func(target, index, _widened(sites, value, shape, sites.is_data(target)))


def _has_rows(weight: Tensor) -> bool:
    """Whether it may have rows for each sample: no parameter reaches it but through a site."""
    if weight.grad_fn is None:
        return False
    return not any(type(node) is LEAF for node in behind([weight.grad_fn], inputs_until_sites))


def _batched(sites: Sites, matrices: Sequence[Tensor], kept_axes: int = 2) -> list[Tensor] | None:
    """The operands of a batched product, or None if a weight is only one matrix for each head."""
    lead = torch.broadcast_shapes(*(matrix.shape[:-kept_axes] for matrix in matrices))
    on_data = any(map(sites.is_data, matrices))
    found = []
    for matrix in matrices:
        shape = lead + matrix.shape[-kept_axes:]
        if on_data and sites.is_weight(matrix) and shape == matrix.shape and not _has_rows(matrix):
            return None
        found.append(_widened(sites, matrix, shape, on_data))
    return found


def matmul(sites: Sites, func: Function, input: Tensor, other: Tensor) -> Any:
    if sites.is_weight(other) and other.dim() == 2:
        return sites.linear(input, other.T, None)
    if sites.is_weight(other) and other.dim() == 1 and input.dim() > 1:
        return sites.linear(input, other[None], None).squeeze(-1)
    if sites.is_weight(input) and input.dim() == 2 and other.dim() > 1 and sites.is_data(other):
        return sites.linear(sites.marked(other.mT, True), input, None).mT.contiguous()
    operands = _batched(sites, [input, other]) if min(input.dim(), other.dim()) > 1 else None
    return NotImplemented if operands is None else func(*operands)


def baddbmm(
    sites: Sites, func: Function, input: Tensor, batch1: Tensor, batch2: Tensor, **scales: Any
) -> Any:
    operands = _batched(sites, [batch1, batch2])
    if operands is None:
        return NotImplemented
    shape = batch1.shape[:2] + batch2.shape[2:]
    on_data = any(map(sites.is_data, (input, batch1, batch2)))
    return func(_widened(sites, input, shape, on_data), *operands, **scales)


def attention(
    sites: Sites,
    func: Function,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    *args: Any,
    **kwargs: Any,
) -> Any:
    operands = _batched(sites, [query, key, value], 3 if kwargs.get("enable_gqa") else 2)
    if operands is None:
        return NotImplemented
    if sites.is_weight(attn_mask):
        lead = torch.broadcast_shapes(
            *(one.shape[:-3] + (1,) * (one.dim() > 2) for one in operands)
        )
        shape = torch.broadcast_shapes((*lead, 1, key.shape[-2]), (*query.shape[:-1], 1))
        attn_mask = _widened(sites, attn_mask, shape, any(map(sites.is_data, operands)))
    elif sites.is_data(attn_mask):
        operands = [_widened(sites, one, one.shape, True) for one in operands]
    return func(*operands, attn_mask, *args, **kwargs)


def einsum(sites: Sites, func: Function, equation: str, operands: Sequence[Tensor]) -> Any:
    """Treats data times one weight as a linear layer, unless they share an axis that is kept."""
    terms, arrow, result = equation.replace(" ", "").replace("...", ".").partition("->")
    if len(operands) != 2 or not arrow:
        return NotImplemented
    pairs = sorted(
        zip(operands, terms.split(","), strict=True), key=lambda p: sites.is_weight(p[0])
    )
    (x, x_axes), (weight, weight_axes) = pairs
    summed = [axis for axis in weight_axes if axis in x_axes]
    new = [axis for axis in weight_axes if axis not in x_axes]
    rows = "".join(axis for axis in x_axes if axis not in summed)
    repeated = len(set(x_axes)) < len(x_axes) or len(set(weight_axes)) < len(weight_axes)
    if "." in weight_axes or repeated or not rows or set(result) != {*rows, *new}:
        return NotImplemented
    sizes = dict(zip(weight_axes, weight.shape, strict=True))

    def rearranged(tensor: Tensor, old: str, wanted: str) -> Tensor:
        return torch.einsum(f"{old}->{wanted}".replace(".", "..."), tensor)

    x = rearranged(x, x_axes, rows + "".join(summed))
    if (
        not summed
        or not sites.is_data(x)
        or list(x.shape[-len(summed) :]) != [sizes[a] for a in summed]
    ):
        return NotImplemented
    x = sites.marked(x.flatten(-len(summed)), True)
    matrix = weight.permute([weight_axes.index(axis) for axis in new + summed])
    product = sites.linear(x, matrix.reshape(-1, x.shape[-1]), None)
    product = product.reshape(*x.shape[:-1], *[sizes[axis] for axis in new])
    return rearranged(product, rows + "".join(new), result)


# By the name of torch's built-in function or method.
FUNCTIONS: dict[str, Function] = {
    **dict.fromkeys(("expand", "expand_as", "broadcast_to"), expand),
    **dict.fromkeys(("repeat", "tile"), repeat),
    "repeat_interleave": repeat_interleave,
    **dict.fromkeys(("cat", "concat", "concatenate", "stack", "hstack"), concatenate),
    "__setitem__": assign,
    **dict.fromkeys(("matmul", "__matmul__", "mm", "bmm", "mv"), matmul),
    "baddbmm": baddbmm,
    "scaled_dot_product_attention": attention,
    "einsum": einsum,
}
