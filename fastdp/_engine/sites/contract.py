"""The contract of a site, which is a call where a weight meets sample data.

A site's forward is the ordinary one. Its backward returns the input gradient, returns no gradient
to its weights, and hands their sample grads to whichever pass is running. The forward does not know
which pass that will be, so one graph, compiled or checkpointed, serves all of these:

    no pass              only the input gradient is computed
    `probe.Probe`        sees which samples' rows have a gradient
    `passes.SinglePass`  holds the sample grads until the clip factors are known
    `passes.NormPass`    takes their norms and drops them
    `passes.SumPass`     adds them, clipped, to the sum

The sites are in `layer`, `broadcast`, `cross_entropy`, `fallback` and `compile.site`.
"""

import contextlib
import functools
import itertools
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol, TypeVar

import torch
from torch import Tensor

from fastdp._engine.graph import Edge, behind, inputs_until_sites, is_site_node
from fastdp._engine.rows.layouts import Layout
from fastdp._engine.sample_grads.base import SampleGrad
from fastdp._torch_compat.nodes import LEAF, node_type
from fastdp._torch_compat.runtime import is_under_torch_func, pack_hook, tracing_state
from fastdp._torch_compat.tensors import hooks_of
from fastdp.errors import GAN_RECIPE, FastDPError

Function = TypeVar("Function", bound=type[torch.autograd.Function])
Work = Callable[..., object]


class SiteNode(Protocol):
    """What every site leaves on its node of the autograd graph."""

    channel: int
    kind: Hashable  # What it computes.
    key: Hashable  # The same for the same call in every step.
    shape: tuple[int, ...]  # Of the output.
    row_axes: int  # How many leading axes may hold the samples.
    on_data: bool  # If not, it may yet have a row for each sample, as `token.expand(B, d)` does.
    leaves: tuple[Tensor, ...]  # The nearest parameters behind its weights.
    direct: bool  # Whether its weights are parameters themselves.
    first_weight: int  # Its inputs come first among `next_functions`, then its weights.
    next_functions: tuple[Edge, ...]
    pack_hook: Any  # The hook for saved tensors that it was made under, such as a checkpoint's.
    layout: Layout | None  # Set before each backward. None if samples share its rows.


class Visit(NamedTuple):
    """What a site is to do in the running pass."""

    grads: Tensor | None  # The output gradients to work with.
    layout: Layout | None = None  # If given, sample grads are wanted for `grads`.
    pulled: Tensor | None = None  # Per-sample gradients `[B, *shape]` of its output as a weight.


class Receiver(Protocol):
    """A running pass."""

    last: bool  # Whether it frees the graph.

    def visit(self, site: SiteNode, grads: Tensor | None) -> Visit:
        """Is shown a site's output gradients, and says what the site is to do with them."""

    def postpones(self, site: SiteNode, work: Work, tensors: tuple[Tensor, ...]) -> bool:
        """Whether it will call `work(site, receiver, *tensors)` later, for the sample grads.

        `tensors` are the output gradients, the input and the weight. If it will, the site just
        returns the input gradient.
        """

    def passes_on(self, site: SiteNode) -> bool:
        """Whether an expansion returns the ordinary gradient of its operand."""

    def deliver(self, edge: Edge, sample_grad: SampleGrad) -> None:
        """Takes the sample grad of the weight at the end of `edge`."""

    def deliver_compiled(self, parameter: Tensor, sample_grad: SampleGrad, grads: Tensor) -> None:
        """The same from a compiled graph, with one gradient for each row of `grads`."""

    def arrive(self, parameter_id: int, grad: Tensor | None) -> None:
        """Autograd has been through every use of a parameter, and has this gradient for it."""


# A channel is a number that stands for one clipper, so that the graph need not hold the clipper.
new_channel = itertools.count().__next__
# The running pass of each clipper, by its channel.
receivers: dict[int, Receiver] = {}
# True within `suspended`.
is_suspended = False


@contextlib.contextmanager
def suspended() -> Iterator[None]:
    """Makes no sites. The guards still refuse any ordinary gradient that reaches a parameter."""
    global is_suspended
    try:
        is_suspended = True
        yield
    finally:
        is_suspended = False


def is_guarded(tensor: Tensor | None, channel: int | None) -> bool:
    """Whether it is a parameter of the clipper on `channel`."""
    hooks = (None if tensor is None else hooks_of(tensor)) or {}
    return any(getattr(hook, "channel", -1) == channel for hook in hooks.values())


def receiver_of(channel: int | None, parameters: Iterable[Tensor | None]) -> Receiver | None:
    """The running pass, or None.

    With none, it checks that the parameters still have guards, which refuse to lose a gradient.
    """
    if channel in receivers:
        return receivers[channel]
    if not all(is_guarded(parameter, channel) for parameter in parameters):
        raise FastDPError(
            "A DP layer's gradient has no clipper to go to: the one that it had in the forward "
            "pass no longer holds its parameters. Make a Clipper for the model as it is now, and "
            "run the forward pass again."
        )
    return None


def _own_leaves(site: SiteNode) -> tuple[Tensor, ...]:
    edges = site.next_functions[site.first_weight :]
    return tuple(node.variable for node, _ in edges if node is not None)


def _key(site: SiteNode) -> Hashable:
    return site.kind, len(site.shape), site.on_data, site.direct, *map(id, site.leaves)


def site_function(function: Function) -> Function:
    """Marks the nodes of an autograd function as sites."""
    kind = node_type(function)
    kind.is_site, kind.direct, kind.layout = True, True, None
    # A step whose proof is reused reads neither.
    for name, read in ("leaves", _own_leaves), ("key", _key):
        setattr(kind, name, lazy := functools.cached_property(read))
        lazy.__set_name__(kind, name)
    return function


def _nearest_leaves(weights: Iterable[Tensor]) -> tuple[Tensor, ...]:
    """The parameters that `weights` are computed from. A site on the way stands for its own."""
    found: dict[int, Tensor] = {}
    heads = [torch.autograd.graph.get_gradient_edge(weight).node for weight in weights]
    for node in behind(heads, inputs_until_sites):
        if type(node) is LEAF:
            found[id(node.variable)] = node.variable
        elif is_site_node(node):
            found.update((id(leaf), leaf) for leaf in node.leaves)
    return tuple(found.values())


def channel_of(weights: Sequence[Tensor]) -> int | None:
    """The channel of the clipper whose parameters these are, or are computed from."""
    for leaf in _nearest_leaves(weights):
        for hook in (hooks_of(leaf) or {}).values():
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
    site.channel, site.kind, site.shape, site.row_axes = channel, kind, output.shape, row_axes
    site.on_data, site.first_weight, site.pack_hook = on_data, first_weight, pack_hook()
    for weight in weights:
        if weight is not None and not weight.is_leaf:
            trainable = [one for one in weights if one is not None and one.requires_grad]
            site.direct, site.leaves = False, _nearest_leaves(trainable)
            break
    return output


def enter(site: SiteNode, grads: Tensor | None) -> tuple[Receiver | None, Visit]:
    """Starts a site's backward. Returns the running pass, and what that wants of the site."""
    if torch.is_grad_enabled():
        raise FastDPError(
            "create_graph=True reached a DP layer, as in a gradient penalty. Take that gradient "
            f"with torch.func.grad, or call clipper.remove(). {GAN_RECIPE}"
        )
    receiver = receivers.get(site.channel) or receiver_of(site.channel, site.leaves)
    return receiver, receiver.visit(site, grads) if receiver else Visit(grads)


def sites_are_made() -> bool:
    """Whether calls become sites now. They do not under `no_grad`, `torch.func` or a tracer.

    An ordinary gradient that then reaches a parameter is refused by its guard.
    """
    return torch.is_grad_enabled() and not (
        is_suspended or is_under_torch_func() or tracing_state()
    )


def lowered_dtype(x: Tensor, weight: Tensor) -> torch.dtype | None:
    """The dtype that autocast gives the operands of a product, or None if it leaves them."""
    # A device is an object that takes long to make.
    device_type = "cuda" if x.is_cuda else "cpu" if x.is_cpu else x.device.type
    if device_type == "meta" or not torch.is_autocast_enabled(device_type):
        return None
    if not x.is_floating_point() or torch.float64 in (x.dtype, weight.dtype):
        return None
    return torch.get_autocast_dtype(device_type)
