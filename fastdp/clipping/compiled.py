"""The site with a rule, in a compiled graph: an op with a side effect hands its records over."""

import itertools
import weakref
from collections.abc import Sequence
from typing import Any

import torch
import torch._functorch.config
from torch import Tensor
from torch._library.effects import EffectType

from fastdp.clipping import records
from fastdp.clipping.rules import Rule
from fastdp.clipping.site import lowered_dtype, receiver_of

# The channels that a compiled graph has delivered to.
compiled_channels: set[int] = set()


class Port:
    """Connects one layer to a clipper's channel.

    A compiled graph may copy a parameter, and would be recompiled for every constant that differs
    between layers. So it names the layer by `key`, a tensor that is one of its inputs.
    """

    def __init__(self, channel: int, layer: torch.nn.Module) -> None:
        self.channel, self.layer, number = channel, layer, _new_port_number()
        self.key = torch.tensor([number], device="cpu")
        _ports[number] = self

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of the layer has other parameters, so it has no port."""
        return type(None), ()


_new_port_number = itertools.count().__next__
_ports: weakref.WeakValueDictionary[int, Port] = weakref.WeakValueDictionary()


@torch.library.custom_op("fastdp::_deliver", mutates_args=())
def _deliver_from_graph(
    key: Tensor,
    attribute: str,
    kind: str,
    tensors: Sequence[Tensor],
    settings: Sequence[int],
    output_grads: Tensor,
) -> None:
    port = _ports.get(int(key))
    parameter: Any = port and getattr(port.layer, attribute)
    receiver = receiver_of(port.channel if port else None, [parameter])
    if port and receiver:
        compiled_channels.add(port.channel)
        # A compiled graph reuses its buffers as soon as an op has returned.
        copies = [tensor.clone() for tensor in tensors]
        record = getattr(records, kind)(*copies, settings=settings)
        receiver.deliver_compiled(parameter, record, output_grads)


_deliver_from_graph.register_fake(lambda *args: None)
# An effect is neither dropped as dead code nor merged with an identical call.
_deliver_from_graph.register_effect(EffectType.ORDERED)


@torch.compiler.assume_constant_result
def _allow_repeated_backward() -> bool:
    """A compiled backward that is given its saved tensors to overwrite cannot run twice."""
    torch._functorch.config.donated_buffer = False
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
        input_grad, *left = ctx.rule.backward(grads, x, weight, needs)
        for name, record, needed in zip(ctx.names, left, needs[1:], strict=True):
            if needed:
                tensors, settings = list(record.tensors), list(record.settings)
                kind = type(record).__name__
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
    """The port's module holds the weight and the bias under `names`."""
    _allow_repeated_backward()
    lowered = lowered_dtype(x, weight) if rule.follows_autocast else None
    x = x if lowered is None else x.to(lowered)
    return _CompiledSite.apply(port.key, names, rule, lowered, x, weight, bias)
