"""The site contract: a call where parameters meet sample data.

A site's forward is the ordinary one. Its backward returns the input gradient, returns no gradient
to its weights, and hands their records to whichever pass is running. The forward does not know
the mode, so one graph, compiled or checkpointed, serves all five:

    pass through   no pass is running: only the input gradient is computed
    probe          `probe.ProbePass` sees which samples' rows answer
    record         `passes.RecordPass` holds the records until the clip factors are known
    norm only      `passes.NormPass` takes their norms and drops them
    sum            `passes.SumPass` adds them, clipped, to the sums

The sites themselves are in `ruled`, `compiled`, `expansion`, `logits` and `opaque`.
"""

import itertools
from collections.abc import Hashable, Iterable, Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from fastdp.clipping.layouts import Layout
from fastdp.clipping.records import Record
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


def is_guarded(tensor: Tensor | None, channel: int | None) -> bool:
    """Whether it is a parameter of the clipper on `channel`."""
    hooks = getattr(tensor, "_backward_hooks", None) or {}
    return any(getattr(hook, "channel", -1) == channel for hook in hooks.values())


def receiver_of(channel: int | None, parameters: Iterable[Tensor | None]) -> Receiver | None:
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
    receiver = receiver_of(site.channel, site.leaves)
    return receiver, receiver.visit(site, grads) if receiver else Visit(grads)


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
