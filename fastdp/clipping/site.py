"""The site contract: a call where parameters meet sample data.

A site's forward is the ordinary one. Its backward returns the input gradient, returns no gradient
to its weights, and hands their records to whichever pass is running. The forward does not know
the mode, so one graph, compiled or checkpointed, serves all five:

    pass through   no pass is running: only the input gradient is computed
    probe          `probe.ProbePass` sees which samples' rows answer
    record         `passes.RecordPass` holds the records until the clip factors are known
    norm only      `passes.NormPass` takes their norms and drops them
    sum            `passes.SumPass` adds them, clipped, to the sums

This file has the contract and the site with a fast rule. `expansion` and `opaque` have the others.
"""

import itertools
import weakref
from collections.abc import Hashable, Iterable, Sequence
from typing import Any, NamedTuple, Protocol

import torch
import torch._functorch.config
from torch import Tensor
from torch._library.effects import EffectType

from fastdp.clipping import records
from fastdp.clipping.layouts import Layout, Regular
from fastdp.clipping.merging import Part, in_part
from fastdp.clipping.records import KeptRecord, Record
from fastdp.clipping.rules import Rule
from fastdp.errors import FastDPError

# A node of the autograd graph, and the number of one of its outputs.
Edge = tuple[Any, int]
LEAF: Any = torch._C._functions.AccumulateGrad


class SiteNode(Protocol):
    """What every site leaves on its node of the autograd graph."""

    channel: int
    key: Hashable  # The same for the same call in every step.
    shape: tuple[int, ...]  # Of the output.
    row_axes: int  # How many leading axes may hold the samples.
    on_data: bool  # If not, it may yet have a row for each sample, as `token.expand(B, d)` does.
    leaves: tuple[Tensor, ...]  # The nearest parameters behind its weights.
    direct: bool  # Whether its weights are parameters themselves.
    first_weight: int  # Its inputs come first among `next_functions`, then its weights.
    next_functions: tuple[Edge, ...]
    layout: Layout | None  # Set before each backward. None if samples share its rows.


class Visit(NamedTuple):
    """What a site is to do in the running pass."""

    grads: Tensor | None  # The output gradients to work with.
    layout: Layout | None = None  # If given, records are wanted for `grads`.
    pulled: Tensor | None = None  # Per-sample gradients `[B, *shape]` of its output as a weight.


class Receiver(Protocol):
    """A running pass."""

    last: bool  # Whether it frees the graph.

    def visit(self, site: SiteNode, grads: Tensor | None) -> Visit: ...

    def passes_on(self, site: SiteNode) -> bool:
        """Whether an expansion returns the ordinary gradient of its operand."""

    def deliver(self, edge: Edge, record: Record) -> None: ...

    def deliver_compiled(self, parameter: Tensor, record: Record, grads: Tensor) -> None: ...

    def arrive(self, parameter_id: int, grad: Tensor | None) -> None:
        """Autograd has been through every use of a parameter, and has this gradient for it."""


new_channel = itertools.count().__next__
# The running pass of each clipper, by its channel.
receivers: dict[int, Receiver] = {}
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


def is_guarded(tensor: Tensor | None, channel: int | None) -> bool:
    """Whether it is a parameter of the clipper on `channel`."""
    hooks = getattr(tensor, "_backward_hooks", None) or {}
    return any(getattr(hook, "channel", -1) == channel for hook in hooks.values())


def _receiver(channel: int | None, parameters: Iterable[Tensor | None]) -> Receiver | None:
    """The running pass. If there is none, the parameters' guards refuse to lose a gradient."""
    if channel in receivers:
        return receivers[channel]
    if not all(is_guarded(parameter, channel) for parameter in parameters):
        raise FastDPError(
            "A DP layer's gradient has no clipper to go to. Its clipper was removed or replaced "
            "after the forward pass, or it ran with another model's parameters. Make a Clipper for "
            "the model as it is now, and run the forward pass again."
        )
    return None


def is_site_node(node: object) -> bool:
    return getattr(type(node), "is_site", False)


def _nearest_leaves(weights: Iterable[Tensor]) -> tuple[Tensor, ...]:
    found: dict[int, Tensor] = {}
    waiting: list[Any] = [torch.autograd.graph.get_gradient_edge(w).node for w in weights]
    seen = set(waiting)
    while waiting:
        node = waiting.pop()
        if type(node) is LEAF or is_site_node(node):
            leaves = (node.variable,) if type(node) is LEAF else node.leaves
            found.update((id(leaf), leaf) for leaf in leaves)
            continue
        children = [child for child, _ in node.next_functions if child and child not in seen]
        seen.update(children)
        waiting += children
    return tuple(found.values())


def channel_of(weights: Sequence[Tensor]) -> int | None:
    """That of the clipper whose parameters these are, or are computed from."""
    for leaf in _nearest_leaves(weights):
        for hook in (leaf._backward_hooks or {}).values():
            if hasattr(hook, "channel"):
                return hook.channel
    return None


def describe(
    output: Tensor,
    channel: int,
    kind: Hashable,
    weights: Sequence[Tensor | None],
    *,
    row_axes: int,
    on_data: bool,
    first_weight: int,
) -> Tensor:
    """Makes the node behind `output` a `SiteNode`, and returns `output`."""
    site: Any = output.grad_fn
    trainable = tuple([w for w in weights if w is not None and w.requires_grad])
    site.direct = all([weight.is_leaf for weight in trainable])
    site.leaves = trainable if site.direct else _nearest_leaves(trainable)
    site.channel, site.shape, site.row_axes = channel, output.shape, row_axes
    site.on_data, site.first_weight, site.layout = on_data, first_weight, None
    site.key = (kind, output.dim(), on_data, site.direct, *map(id, site.leaves))
    return output


def enter(site: SiteNode, grads: Tensor | None) -> tuple[Receiver | None, Visit]:
    """Starts a site's backward."""
    if torch.is_grad_enabled():
        raise FastDPError(
            "create_graph=True reached a DP layer, as in a gradient penalty. Second "
            "derivatives are not clipped: leave that term out, or call clipper.remove()."
        )
    receiver = _receiver(site.channel, site.leaves)
    return receiver, receiver.visit(site, grads) if receiver else Visit(grads)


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
    if receiver := _receiver(port.channel if port else None, [parameter]):
        compiled_channels.add(port.channel)  # type: ignore[union-attr]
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


def _compiled_backward(ctx: Any, grads: Tensor, needs: tuple[bool, ...]) -> Tensor | None:
    x, weight = ctx.saved_tensors
    input_grad, *left = ctx.rule.backward(grads, x, weight, needs)
    for attribute, record, needed in zip(ctx.parts, left, needs[1:], strict=True):
        if needed:
            tensors, settings = list(record.tensors), list(record.settings)
            kind = type(record).__name__
            _deliver_from_graph(ctx.address, attribute, kind, tensors, settings, grads)
    return input_grad


def _deliver(ctx: Any, receiver: Receiver, left: Sequence[Any], layout: Layout) -> None:
    edges = ctx.next_functions[1:]
    for edge, record, part in zip(edges, left, ctx.parts, strict=False):
        if edge[0] is None:
            continue
        if not layout.one_row_each:
            record = record.grouped(layout)
        if part is not None:
            record = in_part(record, part, edge[0].variable.shape)
        receiver.deliver(edge, record)


def _eager_backward(ctx: Any, grads: Tensor | None, needs: tuple[bool, ...]) -> Tensor | None:
    receiver, (grads, layout, pulled) = enter(ctx, grads)
    if pulled is None and (grads is None or (layout is None and not needs[0])):
        return None
    x, weight = ctx.saved_tensors
    if receiver and pulled is not None:
        # Every sample saw the same input here, so it is a batch of B copies.
        samples, dtype = len(pulled), x.dtype if x.is_floating_point() else pulled.dtype
        copies = x.expand(samples, *x.shape).flatten(0, 1)
        input_grads, *left = ctx.rule.backward(
            pulled.flatten(0, 1).to(dtype), copies, weight, needs
        )
        _deliver(ctx, receiver, left, Regular(0, samples, 1, len(x)))
        if needs[0]:
            record = KeptRecord(input_grads.reshape(samples, *x.shape))
            receiver.deliver(ctx.next_functions[0], record)
    if grads is None:
        return None
    if receiver is None or layout is None:
        return ctx.rule.backward(grads, x, weight, (needs[0], False, False))[0]
    if layout.axis:
        grads, x = grads.movedim(layout.axis, 0), x.movedim(layout.axis, 0)
    input_grad, *left = ctx.rule.backward(grads, x, weight, needs)
    _deliver(ctx, receiver, left, layout)
    return input_grad.movedim(0, layout.axis) if layout.axis and needs[0] else input_grad


# The parts of the weight and of the bias that a site uses. None is the whole.
Parts = tuple[Part | None, Part | None]


class Site(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        address: Tensor | None,
        rule: Rule,
        lowered: torch.dtype | None,
        parts: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
    ) -> Tensor:
        ctx.address, ctx.rule, ctx.parts = address, rule, parts
        # In a compiled graph the operands are whole, and `parts` has their names.
        if address is None and parts[0] is not None:
            weight = parts[0].of(weight)
        if address is None and parts[1] is not None and bias is not None:
            bias = parts[1].of(bias)
        if lowered is not None:
            weight, bias = weight.to(lowered), None if bias is None else bias.to(lowered)
        ctx.save_for_backward(x, weight)
        output = rule.forward(x, weight, bias)
        if torch.compiler.is_compiling():
            return output
        ctx.set_materialize_grads(False)
        # Autograd forbids in-place changes to a view that a custom function returns.
        return output.detach() if output._is_view() else output

    @staticmethod
    def backward(ctx: Any, grads: Tensor) -> tuple[Tensor | None, ...]:
        needs = ctx.needs_input_grad[4:]
        run = _compiled_backward if torch.compiler.is_compiling() else _eager_backward
        input_grad = run(ctx, grads, needs)
        return None, None, None, None, input_grad if needs[0] else None, None, None


Site._backward_cls.is_site = True


def sites_are_made() -> bool:
    """Under `torch.func` or a tracer every call is the ordinary function.

    An ordinary gradient that then reaches the parameters is refused there.
    """
    return torch.is_grad_enabled() and not (
        torch._C._are_functorch_transforms_active() or torch.jit.is_tracing()
    )


def lowered_dtype(x: Tensor, weight: Tensor) -> torch.dtype | None:
    """What autocast makes of the operands of a product."""
    device_type = x.device.type
    if device_type == "meta" or not torch.is_autocast_enabled(device_type):
        return None
    if not x.is_floating_point() or torch.float64 in (x.dtype, weight.dtype):
        return None
    return torch.get_autocast_dtype(device_type)


def run_site(
    address: Port | int,
    rule: Rule,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    on_data: bool = True,
    parts: Parts = (None, None),
    names: tuple[str, str] = ("weight", "bias"),
) -> Tensor:
    """`address` is the channel, or the port of a module that holds the two under `names`."""
    lowered = lowered_dtype(x, weight) if rule.follows_autocast else None
    if lowered is not None:
        x = x.to(lowered)
    if torch.compiler.is_compiling():
        assert isinstance(address, Port)
        _allow_repeated_backward()
        return Site.apply(address.key, rule, lowered, names, x, weight, bias)
    output = Site.apply(None, rule, lowered, parts, x, weight, bias)
    return describe(
        output,
        address if isinstance(address, int) else address.channel,
        type(rule),
        (weight, bias),
        row_axes=rule.row_axes(output.dim()),
        on_data=on_data,
        first_weight=1,
    )
