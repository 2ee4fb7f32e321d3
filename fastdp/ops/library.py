"""Registers a Python function as `torch.ops.fastdp.<name>`, with its fake and its derivative."""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

from fastdp._torch_compat.runtime import (
    dispatcher_has_no_work,
    is_in_forward_mode,
    is_under_torch_func,
)
from fastdp._torch_compat.tensors import tree_flatten, tree_leaves, tree_unflatten
from fastdp.errors import FastDPError
from fastdp.ops import backends
from fastdp.ops.checks import has_data

_library = torch.library.Library("fastdp", "FRAGMENT")
Op = TypeVar("Op", bound=Callable[..., Any])
Result = TypeVar("Result")


def operator(
    formula: Callable[..., Any] | None = None, mutates: Sequence[str] = ()
) -> Callable[[Op], Op]:
    """The decorated body checks its arguments and calls `launch`; it is also the op's fake.

    `formula` takes the same arguments and states the result in differentiable PyTorch. It runs
    only when the op is differentiated.
    """

    def register(body: Op) -> Op:
        name = body.__name__
        _library.define(
            name + torch.library.infer_schema(body, mutates_args=mutates),
            tags=(torch.Tag.pt2_compliant_tag,),
        )

        def run(*args: Any, **kwargs: Any) -> Any:
            # Torch would give the result a tangent of zero.
            if is_in_forward_mode():
                raise NotImplementedError(
                    f"fastdp.ops.{name} has no forward-mode derivative. Use torch.func.vjp or grad."
                )
            return body(*args, **kwargs)

        _library.impl(name, run, "CompositeExplicitAutograd")
        torch.library.register_fake(f"fastdp::{name}", body, lib=_library)
        overload = getattr(torch.ops.fastdp, name).default
        transformable = None if mutates else _register_derivative(name, overload, formula)

        @functools.wraps(body)
        def call(*args: Any, **kwargs: Any) -> Any:
            # The way through the dispatcher and back into Python takes as long as a small kernel.
            if not torch.compiler.is_compiling() and dispatcher_has_no_work():
                return body(*args, **kwargs)
            if transformable is not None and is_under_torch_func():
                bound = inspect.signature(body).bind(*args, **kwargs)
                bound.apply_defaults()
                return transformable(*bound.args)
            try:
                return overload(*args, **kwargs)
            except RuntimeError as error:
                # The dispatcher reports arguments that miss the schema as a RuntimeError.
                if f"Declaration: fastdp::{name}" not in str(error):
                    raise
                raise TypeError(f"{name}{inspect.signature(body)}: {error}") from None

        return cast(Op, call)

    return register


def _register_derivative(
    name: str, overload: Callable[..., Any], formula: Callable[..., Any] | None
) -> Callable[..., Any]:
    """Also returns the op in a form for `torch.func`, which cannot use a registered derivative."""

    def save(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        # Lists of numbers stay whole: autograd expects one None for each.
        leaves, ctx.structure = tree_flatten(inputs, is_leaf=_is_number_list)
        ctx.save_for_backward(*(leaf if isinstance(leaf, Tensor) else None for leaf in leaves))
        ctx.constants = [None if isinstance(leaf, Tensor) else leaf for leaf in leaves]

    def backward(ctx: Any, *cotangents: Any) -> Any:
        if formula is None:
            raise FastDPError(f"fastdp.ops.{name} has no derivative; detach its inputs.")
        saved = list(enumerate(ctx.saved_tensors))
        leaves = {i: ctx.constants[i] if tensor is None else tensor for i, tensor in saved}
        variables = {i: t for i, t in saved if t is not None and t.is_floating_point()}

        def results(values: dict[int, Tensor]) -> list[Tensor]:
            arguments = tree_unflatten((leaves | values).values(), ctx.structure)
            return tree_leaves(formula(*arguments))

        pull_back = torch.func.vjp(results, variables)[1]
        (grads,) = pull_back(tree_leaves(cotangents))
        return tree_unflatten([grads.get(i) for i in leaves], ctx.structure)

    torch.library.register_autograd(f"fastdp::{name}", backward, setup_context=save, lib=_library)

    def transformable(*inputs: Any) -> Any:
        leaves, structure = tree_flatten(inputs, is_leaf=_is_number_list)
        results = []

        class Flat(torch.autograd.Function):
            generate_vmap_rule = True

            @staticmethod
            def forward(*leaves: Any) -> tuple[Tensor, ...]:
                outputs, result = tree_flatten(overload(*tree_unflatten(leaves, structure)))
                results.append(result)
                return tuple(outputs)

            @staticmethod
            def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
                save(ctx, tree_unflatten(inputs, structure), output)

            @staticmethod
            def backward(ctx: Any, *cotangents: Any) -> Any:
                return tuple(tree_leaves(backward(ctx, *cotangents)))

        return tree_unflatten(Flat.apply(*leaves), results[0])

    return transformable


def _is_number_list(value: Any) -> bool:
    return isinstance(value, list) and not any(isinstance(item, Tensor) for item in value)


def launch(
    kernel: str, data: Sequence[Tensor], args: tuple[Any, ...], blank: Callable[[], Result]
) -> Result:
    """Runs `kernel` on `args`, unless a tensor of `data` is fake or empty: then gives `blank()`."""
    for tensor in data:
        if not has_data(tensor):
            return blank()
    first = data[0]
    if first.is_cuda and first.get_device() != torch.cuda.current_device():
        # Checking, timing or launching a kernel would make a context on the current GPU.
        with torch.cuda.device(first.device):
            return backends.run(kernel, first.device, *args)
    return backends.run(kernel, first.device, *args)


def launch_in_place(
    kernel: str, data: Sequence[Tensor], args: tuple[Any, ...], written: Sequence[Tensor]
) -> None:
    launch(kernel, data, args, lambda: None)
    # Compiled kernels write through raw pointers, which autograd's version counters do not see.
    torch.autograd.graph.increment_version(written)
