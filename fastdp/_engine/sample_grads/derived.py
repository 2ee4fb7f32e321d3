"""Takes sample grads from derived weights back to the parameters that they are computed from.

The nodes that compute such a weight are a *chain*. No ordinary gradient flows along it, but
autograd still visits its nodes in order. Sample grads wait at a node until that visit, by which
time all uses of the weight have been seen. They are then *pulled* through the chain.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

from fastdp._engine.graph import Edge, behind, is_site_node
from fastdp._engine.sample_grads import channelwise
from fastdp._engine.sample_grads.base import KeptGrad, SampleGrad, SlowGrad
from fastdp._engine.sample_grads.factored import LinearGrad
from fastdp._engine.sample_grads.ragged import RaggedLinearGrad
from fastdp._engine.sample_grads.routes import GHOST, SLOW
from fastdp._engine.sample_grads.shared import merge
from fastdp._engine.streams import CallerStreams
from fastdp._engine.vjp import chunks, looped_vjp, vectorised_vjp, vjp
from fastdp._torch_compat import nodes
from fastdp._torch_compat.nodes import LEAF
from fastdp._torch_compat.tensors import aten_overloads
from fastdp.kernels.numerics import wide

# Fitting a normalisation waits for the device, which is worse than so many per-sample values.
_WORTH_A_WAIT = 1 << 20


@functools.cache
def is_pointwise(name: str) -> bool:
    """Whether torch's function of this name works element by element."""
    return any(torch.Tag.pointwise in overload.tags for overload in aten_overloads(name))


def _native_name(node: Any) -> str:
    """The operation of one of torch's own nodes. A custom function could take any name."""
    return "" if nodes.is_custom_function(node) else nodes.operation(node)


def _is_elementwise(node: Any) -> bool:
    name = _native_name(node)
    tagged = is_pointwise(name.lower()) and name not in nodes.EXTREMA
    return tagged or name in nodes.UNTAGGED_ELEMENTWISE


def _metadata(edge: Edge) -> Any:
    return nodes.outputs_of(edge[0])[edge[1]]


def _shortened(edge: Edge, sample_grad: SampleGrad) -> tuple[Edge, SampleGrad]:
    """Skips the nodes that leave a sample grad as it is: copies, casts and transposes."""
    while type(edge[0]) is not LEAF:
        name, source = _native_name(edge[0]), edge[0].next_functions[0]
        if name == nodes.TRANSPOSE and isinstance(sample_grad, LinearGrad | RaggedLinearGrad):
            sample_grad = sample_grad.transposed()
        elif name in nodes.COPIES:
            here, there = _metadata(edge), _metadata(source)
            same = here.device == there.device and wide(here.dtype) == wide(there.dtype)
            if not same or here.dtype.is_complex or there.dtype.is_complex:
                break
        else:
            break
        edge = source
    return edge, sample_grad


def _segment(
    head: Any, is_end: Callable[[Any], bool] = is_site_node
) -> tuple[list[Any], list[Edge]]:
    """The nodes from `head` back to parameters and sites, and the edges into those."""
    graph = behind([head], lambda node: () if is_end(node) else node.next_functions)
    last = {node for node in graph if type(node) is LEAF or is_end(node)}
    ends = dict.fromkeys(edge for edges in graph.values() for edge in edges if edge[0] in last)
    return [node for node in graph if node not in last], list(ends)


def _ends_normalisation(node: Any) -> bool:
    """Whether it is any site but a broadcast among weights, such as of each channel's mean."""
    return is_site_node(node) and not (getattr(node, "expands_whole", False) and not node.on_data)


def _slopes(edge: Edge, chain: list[Any], ends: list[Edge]) -> tuple[Tensor | None, ...] | None:
    """If the weight depends on each end element by element, the derivative for each."""
    like = _metadata(edge)
    if any(_metadata(one).dtype.is_complex for one in (edge, *ends)):
        return None
    if any(list(_metadata(end).shape) != list(like.shape) for end in ends):
        return None
    outputs, inputs = [GradientEdge(*edge)], [GradientEdge(*end) for end in ends]
    ones = torch.ones(like.shape, dtype=like.dtype, device=like.device)
    slopes = vjp(outputs, inputs, [ones])
    if all(map(_is_elementwise, chain)):
        return slopes
    # Powers of two pass through such a chain without rounding, and through no other unchanged.
    generator = torch.Generator(like.device).manual_seed(0)
    draws = torch.randint(8, like.shape, generator=generator, device=like.device)
    test = ones * (1 - 2 * (draws % 2)) * 2 ** (draws // 2)
    answers = zip(slopes, vjp(outputs, inputs, [test]), strict=True)
    diagonal = all(slope is None or torch.equal(slope * test, answer) for slope, answer in answers)  # type: ignore[arg-type]
    return slopes if diagonal else None


def _total(sample_grads: list[SampleGrad], samples: slice) -> Tensor:
    first, *rest = (sample_grad.chunk(samples).kept().tensors[0] for sample_grad in sample_grads)
    return sum(rest, first)


def _is_slow(sample_grads: list[SampleGrad]) -> bool:
    return any(
        sample_grad.route == SLOW or not isinstance(sample_grad, KeptGrad)
        for sample_grad in sample_grads
    )


class Chains:
    """The sample grads of one pass that are on their way to parameters."""

    def __init__(
        self,
        samples: int,
        take: Callable[[Tensor, SampleGrad], None],
        streams: CallerStreams | None,
    ) -> None:
        self._samples, self._take, self._streams = samples, take, streams
        self._waiting: dict[Any, dict[int, list[SampleGrad]]] = {}
        self._hooks: list[Any] = []
        # For each pull that is running, the nodes and the parameters' ids that it may visit.
        self.pulls: list[set[Any]] = []
        # The expansions that a running pull goes through, as if they were no sites.
        self.crossed: set[Any] = set()
        # The ids of the parameters behind a node that a slow rule has fed.
        self.slowed: set[int] = set()

    def close(self) -> None:
        """Removes the hooks from the graph. Call it when the pass has ended."""
        for hook in self._hooks:
            hook.remove()
        # The pass holds this object, and a cycle would keep the graph until the next collection.
        self._take = lambda parameter, sample_grad: None

    def is_pulling(self, item: Any) -> bool:
        """Whether a node or a parameter's id is visited by a pull, and not by the pass."""
        return any(item in pull for pull in self.pulls)

    def deliver(self, edge: Edge, sample_grad: SampleGrad) -> None:
        """Hands a sample grad to its parameter, or has it wait at the head of its chain."""
        (node, output), sample_grad = _shortened(edge, sample_grad)
        if type(node) is LEAF:
            self._take(node.variable, sample_grad)
            return
        if node not in self._waiting and not is_site_node(node):
            self._hooks.append(node.register_prehook(lambda _: self._reach(node)))
        self._waiting.setdefault(node, {}).setdefault(output, []).append(sample_grad)

    def pulled(self, site: Any) -> Tensor | None:
        """The per-sample gradients of a site's output, from its uses as a weight."""
        waiting = self._waiting.pop(site, None)
        if waiting is None:
            return None
        if _is_slow(waiting[0]):
            self.slowed.update(id(node.variable) for node in behind([site]) if type(node) is LEAF)
        return _total(waiting[0], slice(None))

    def _reach(self, head: Any) -> None:
        if self._streams is None:
            self._pull(head)
        else:
            self._streams.run(self._pull, head)

    def _pull(self, head: Any) -> None:
        if head not in self._waiting or self.is_pulling(head):
            return
        waiting = self._waiting.pop(head)
        reach = {id(node.variable) if type(node) is LEAF else node for node in behind([head])}
        self.pulls.append(reach)
        try:
            chain, ends = _segment(head, _ends_normalisation)
            found = self._by_channel(head, waiting, chain, ends)
            if found is None:
                chain, ends = _segment(head)
                found = self._by_element(head, waiting, chain, ends)
            found = found or self._in_full(head, waiting, chain, ends)
        finally:
            self.pulls.remove(reach)
        for edge, sample_grad in zip(ends, found, strict=True):
            if sample_grad is not None:
                self.deliver(edge, sample_grad)

    def _by_channel(
        self, head: Any, waiting: dict[int, list[SampleGrad]], chain: list[Any], ends: list[Edge]
    ) -> Sequence[SampleGrad | None] | None:
        """Pulls through a normalisation of each output channel, in factored form. Else None."""
        (output, sample_grads), *others = waiting.items()
        like = _metadata((head, output))
        if others or not all(map(channelwise.is_factored, sample_grads)) or 0 in like.shape:
            return None
        if all(map(_is_elementwise, chain)) or any(type(node) is not LEAF for node, _ in ends):
            return None
        leaves, channels = [node.variable for node, _ in ends], like.shape[0]
        weights = [leaf for leaf in leaves if leaf.numel() != channels]
        if len(weights) != 1 or weights[0].shape != tuple(like.shape):
            return None
        is_wide = all(leaf.dtype == like.dtype == wide(like.dtype) for leaf in leaves)
        if not is_wide or weights[0].device != like.device or weights[0].numel() < 3 * channels:
            return None
        if not weights[0].is_cpu and self._samples * weights[0].numel() < _WORTH_A_WAIT:
            return None
        outputs, inputs = [GradientEdge(head, output)], [GradientEdge(*end) for end in ends]
        self.crossed = set(filter(is_site_node, chain))
        try:
            found = channelwise.fit(
                weights[0],
                leaves,
                lambda g: vjp(outputs, inputs, [g.reshape(like.shape).contiguous()]),
            )
        finally:
            self.crossed = set()
        return found and channelwise.pulled(merge(sample_grads, None), found)

    def _by_element(
        self, head: Any, waiting: dict[int, list[SampleGrad]], chain: list[Any], ends: list[Edge]
    ) -> list[SampleGrad | None] | None:
        """Pulls through an element-wise chain, such as a mask, in factored form. Else None."""
        (output, sample_grads), *others = waiting.items()
        if others or any(isinstance(sample_grad, KeptGrad) for sample_grad in sample_grads):
            return None
        slopes = _slopes((head, output), chain, ends)
        if slopes is None:
            return None
        sample_grad = merge(sample_grads, GHOST)
        return [None if slope is None else sample_grad.masked(slope) for slope in slopes]

    def _in_full(
        self, head: Any, waiting: dict[int, list[SampleGrad]], chain: list[Any], ends: list[Edge]
    ) -> list[SampleGrad | None]:
        """Pulls each sample's whole gradient through the chain, a few samples at a time."""
        outputs = [GradientEdge(head, output) for output in waiting]
        inputs = [GradientEdge(*end) for end in ends]
        size = sum(torch.Size(_metadata((head, output)).shape).numel() for output in waiting)
        simple = all(
            _is_elementwise(node) or _native_name(node) in nodes.SAFE_UNDER_VMAP for node in chain
        )
        pull = vectorised_vjp if simple else looped_vjp
        pieces = [
            pull(
                outputs, inputs, [_total(sample_grads, chunk) for sample_grads in waiting.values()]
            )
            for chunk in chunks(self._samples, size)
        ]
        kind = SlowGrad if any(map(_is_slow, waiting.values())) else KeptGrad
        return [
            None if parts[0] is None else kind(torch.cat(parts) if parts[1:] else parts[0])
            for parts in zip(*pieces, strict=True)
        ]
