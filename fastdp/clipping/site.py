"""The site contract: a call where parameters meet sample data.

A site's forward is the ordinary one. Its backward returns the input gradient, returns no gradient
to its parameters, and hands their records to whichever pass is running. The forward does not know
the mode, so one graph, compiled or checkpointed, serves all five:

    pass through   no pass is running: only the input gradient is computed
    probe          `probe.ProbePass` sees which samples' rows answer
    record         `passes.RecordPass` holds the records until the clip factors are known
    norm only      `passes.NormPass` takes their norms and drops them
    sum            `passes.SumPass` adds them, clipped, to the sums
"""

import itertools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch._functorch.config
from torch import Tensor
from torch._library.effects import EffectType
from torch.nn.parallel import DistributedDataParallel

from fastdp.clipping import records
from fastdp.clipping.records import Record
from fastdp.clipping.rules import Rule
from fastdp.errors import FastDPError

# Takes a parameter, its record and the site's output gradients.
Receiver = Callable[[Tensor, Record, Tensor], None]

new_channel = itertools.count().__next__
# The running pass of each clipper, by its channel.
receivers: dict[int, Receiver] = {}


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


DDP_REFUSAL = (
    "DistributedDataParallel (DDP) is not supported: its reducer would replace the clipped sum. "
    "Train the unwrapped model in one process."
)


def _receiver(channel: int | None, parameter: Tensor | None) -> Receiver | None:
    """The running pass. If there is none, the parameter's guard refuses to lose its gradient."""
    if channel in receivers:
        return receivers[channel]
    hooks = getattr(parameter, "_backward_hooks", None) or {}
    if not any(getattr(hook, "channel", -1) == channel for hook in hooks.values()):
        raise FastDPError(
            "A DP layer's gradient has no clipper to go to. Its clipper was removed or replaced "
            "after the forward pass, or it ran with another model's parameters. Make a Clipper for "
            "the model as it is now, and run the forward pass again."
        )
    return None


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
    if receive := _receiver(port.channel if port else None, parameter):
        # A compiled graph reuses its buffers as soon as an op has returned.
        copies = [tensor.clone() for tensor in tensors]
        record = getattr(records, kind)(*copies, settings=settings)
        receive(parameter, record, output_grads)


_deliver_from_graph.register_fake(lambda *args: None)
# An effect is neither dropped as dead code nor merged with an identical call.
_deliver_from_graph.register_effect(EffectType.ORDERED)


@torch.compiler.assume_constant_result
def _allow_repeated_backward() -> bool:
    """A compiled backward that is given its saved tensors to overwrite cannot run twice."""
    torch._functorch.config.donated_buffer = False
    return True


def _deliver(ctx: Any, index: int, record: Record, output_grads: Tensor) -> None:
    if torch.compiler.is_compiling():
        tensors, settings = list(record.tensors), list(record.settings)
        attribute, kind = ("weight", "bias")[index], type(record).__name__
        _deliver_from_graph(ctx.address, attribute, kind, tensors, settings, output_grads)
    elif receive := _receiver(ctx.address, ctx.parameters[index]):
        receive(ctx.parameters[index], record, output_grads)


class Site(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        address: int | Tensor,
        rule: Rule,
        lowered: torch.dtype | None,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
    ) -> Tensor:
        # Not among the saved tensors, which checkpointing replaces with other objects.
        ctx.address, ctx.rule, ctx.parameters = address, rule, (weight, bias)
        if lowered is not None:
            weight, bias = weight.to(lowered), None if bias is None else bias.to(lowered)
        ctx.save_for_backward(x, weight)
        output = rule.forward(x, weight, bias)
        # Autograd forbids in-place changes to a view that a custom function returns.
        return output if torch.compiler.is_compiling() or not output._is_view() else output.detach()

    @staticmethod
    def backward(ctx: Any, output_grads: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled() and not torch.compiler.is_compiling():
            raise FastDPError(
                "create_graph=True reached a DP layer, as in a gradient penalty. Second "
                "derivatives are not clipped: leave that term out, or call clipper.remove()."
            )
        needs = ctx.needs_input_grad[3:]
        x, weight = ctx.saved_tensors
        input_grad, *left = ctx.rule.backward(output_grads, x, weight, needs)
        for index, record in enumerate(left):
            if needs[1 + index]:
                _deliver(ctx, index, record, output_grads)
        return None, None, None, input_grad if needs[0] else None, None, None


def is_site(weight: Tensor | None, bias: Tensor | None) -> bool:
    """Whether a call with these tensors is a site. If not, it is the ordinary function.

    A weight that is computed from parameters makes no site, nor does a call under `torch.func` or
    a tracer. An ordinary gradient that then reaches the parameters is refused there.
    """
    if weight is None or not torch.is_grad_enabled():
        return False
    if torch._C._are_functorch_transforms_active() or torch.jit.is_tracing():
        return False
    trainable = [type(t) for t in (weight, bias) if t is not None and t.requires_grad]
    return len(trainable) > 0 and trainable.count(torch.nn.Parameter) == len(trainable)


def run_site(port: Port, rule: Rule, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if DistributedDataParallel._active_ddp_module is not None:
        raise FastDPError(DDP_REFUSAL)
    address: int | Tensor
    if torch.compiler.is_compiling():
        _allow_repeated_backward()
        address = port.key
    else:
        address = port.channel
    lowered, device_type = None, x.device.type
    if (
        rule.follows_autocast
        and device_type != "meta"
        and torch.is_autocast_enabled(device_type)
        and x.is_floating_point()
        and torch.float64 not in (x.dtype, weight.dtype)
    ):
        lowered = torch.get_autocast_dtype(device_type)
        x = x.to(lowered)
    return Site.apply(address, rule, lowered, x, weight, bias)
