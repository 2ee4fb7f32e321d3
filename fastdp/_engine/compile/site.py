"""A layer's site in a compiled graph. An op with a side effect hands its sample grads over."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fastdp._engine import process_state
from fastdp._engine.sample_grads import factored
from fastdp._engine.sites.contract import lowered_dtype, receiver_of
from fastdp._engine.sites.ports import Port, port_of
from fastdp._engine.sites.rules import Rule
from fastdp._torch_compat import compiler


@torch.library.custom_op("fastdp::_deliver", mutates_args=())
def _deliver_from_graph(
    key: Tensor,
    attribute: str,
    kind: str,
    tensors: Sequence[Tensor],
    settings: Sequence[int],
    output_grads: Tensor,
) -> None:
    port = port_of(key)
    parameter: Any = port and getattr(port.layer, attribute)
    receiver = receiver_of(port.channel if port else None, [parameter])
    if port and receiver:
        port.was_compiled = True
        # A compiled graph reuses its buffers as soon as an op has returned.
        copies = [tensor.clone() for tensor in tensors]
        sample_grad = getattr(factored, kind)(*copies, settings=settings)
        receiver.deliver_compiled(parameter, sample_grad, output_grads)


_deliver_from_graph.register_fake(lambda *args: None)
_deliver_from_graph.register_effect(compiler.ORDERED_EFFECT)


@torch.compiler.assume_constant_result
def _allow_repeated_backward() -> bool:
    """Runs while a graph is traced: the probe and the second pass run its backward again."""
    process_state.require(compiler.keeping_saved_tensors)
    # In some versions of torch, each thread has its own setting.
    compiler.keep_saved_tensors()
    return True


class _CompiledSite(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        key: Tensor,
        names: tuple[str, str],
        rule: Rule,
        lowered: torch.dtype | None,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
    ) -> Tensor:
        ctx.port_key, ctx.names, ctx.rule = key, names, rule
        if lowered is not None:
            weight, bias = weight.to(lowered), None if bias is None else bias.to(lowered)
        ctx.save_for_backward(x, weight)
        return rule.forward(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, grads: Tensor) -> tuple[Tensor | None, ...]:
        needs, (x, weight) = ctx.needs_input_grad[4:], ctx.saved_tensors
        input_grad, *by_row = ctx.rule.backward(grads, x, weight, needs)
        for name, sample_grad, needed in zip(ctx.names, by_row, needs[1:], strict=True):
            if needed:
                tensors, settings = list(sample_grad.tensors), list(sample_grad.settings)
                kind = type(sample_grad).__name__
                _deliver_from_graph(ctx.port_key, name, kind, tensors, settings, grads)
        return None, None, None, None, input_grad if needs[0] else None, None, None


def run_compiled_site(
    port: Port,
    rule: Rule,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    names: tuple[str, str] = ("weight", "bias"),
) -> Tensor:
    """Runs `rule` as a site. The port's module holds the weight and the bias under `names`."""
    _allow_repeated_backward()
    lowered = lowered_dtype(x, weight) if rule.follows_autocast else None
    x = x if lowered is None else x.to(lowered)
    return _CompiledSite.apply(port.key, names, rule, lowered, x, weight, bias)
