"""The slow rule: runs any function of data and weights so that each result is a fallback site."""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from fastdp._engine.graph import behind
from fastdp._engine.interception.site_factory import Sites, outside_checkpoints
from fastdp._engine.sites import fallback
from fastdp._torch_compat.nodes import LEAF
from fastdp._torch_compat.tensors import tree_flatten, tree_unflatten


def _is_tracked(value: Any) -> bool:
    return isinstance(value, Tensor) and value.requires_grad


def _depends_on(results: list[Tensor], leaves: list[Tensor]) -> bool:
    nodes = behind(get_gradient_edge(result).node for result in results)
    reached = {id(node.variable) for node in nodes if type(node) is LEAF}
    return any(id(leaf) in reached for leaf in leaves)


def run(sites: Sites, func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    name = getattr(func, "__name__", str(func))
    in_place = name == "__setitem__" or (name.endswith("_") and not name.endswith("__"))
    values, structure = tree_flatten((args, kwargs))
    tracked = {id(value): value for value in values if _is_tracked(value)}.values()
    weights = [tensor for tensor in tracked if sites.is_weight(tensor)]
    inputs = [tensor for tensor in tracked if not sites.is_weight(tensor)]
    stand_ins = {id(tensor): tensor.detach().requires_grad_() for tensor in tracked}
    inner_inputs, inner_weights = ([stand_ins[id(t)] for t in group] for group in (inputs, weights))

    def evaluate(clean: bool) -> tuple[list[Any], Any]:
        operands = [
            value.detach().nan_to_num(0, 0, 0)
            if clean and sites.is_data(value)
            else stand_ins.get(id(value), value)
            for value in values
        ]
        inner_args, inner_kwargs = tree_unflatten(operands, structure)
        with outside_checkpoints():
            if not in_place:
                return tree_flatten(func(*inner_args, **inner_kwargs))
            target = inner_args[0].clone()
            func(target, *inner_args[1:], **inner_kwargs)
            return tree_flatten(target)

    results, result_structure = evaluate(clean=False)
    differentiable = list(filter(_is_tracked, results))
    if not _depends_on(differentiable, inner_weights):
        # The weights only lent their shape or dtype, and the result may have to be a view.
        return func(*args, **kwargs)
    finite = all(result.isfinite().all() for result in differentiable)
    cleaned = [None] * len(results) if finite else evaluate(clean=True)[0]
    for i, (result, clean) in enumerate(zip(results, cleaned, strict=True)):
        if _is_tracked(result):
            call = fallback.Call(
                result, inner_inputs, inner_weights, clean if _is_tracked(clean) else None
            )
            results[i] = fallback.adopt(sites.channel, name, i, call, inputs, weights)
    if not in_place:
        return tree_unflatten(results, result_structure)
    args[0].copy_(results[0])
    return None if name == "__setitem__" else args[0]
