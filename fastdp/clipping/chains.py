"""Pulls records back through chains: the parts of the graph that compute weights from parameters.

No ordinary gradient flows along a chain, but autograd still visits its nodes in order. Records wait
at a node until then, when all uses of that weight have been seen.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

from fastdp.clipping.graph import behind, operation
from fastdp.clipping.merging import merge
from fastdp.clipping.pieces import chunks, looped_vjp, vectorised_vjp, vjp
from fastdp.clipping.records import KeptRecord, LinearRecord, Record, SlowRecord
from fastdp.clipping.routes import GHOST, SLOW
from fastdp.clipping.site import LEAF, Edge, is_site_node
from fastdp.clipping.streams import CallerStreams
from fastdp.kernels.numerics import wide

_COPIES = {"ToCopy", "Clone", "Alias"}
# Dropout is a product on the CPU, and a node of its own on a GPU.
_ELEMENTWISE = _COPIES | {"NativeDropout"}
# Beside the element-wise nodes, these are trusted under vmap.
_SIMPLE = {
    "View",
    "UnsafeView",
    "ReshapeAlias",
    "T",
    "Transpose",
    "Permute",
    "Squeeze",
    "Unsqueeze",
}
_SIMPLE |= {"Slice", "Select", "Split", "SplitWithSizes", "Cat", "Stack", "Sum", "Mean", "Mm"}


@functools.cache
def is_pointwise(name: str) -> bool:
    """Whether torch's function of this name works element by element."""
    packet = getattr(torch.ops.aten, name, None)
    overloads = packet.overloads() if isinstance(packet, torch._ops.OpOverloadPacket) else []
    return any(torch.Tag.pointwise in getattr(packet, overload).tags for overload in overloads)


def _native_name(node: Any) -> str:
    """A custom function may have any name."""
    return "" if isinstance(node, torch.autograd.function.FunctionCtx) else operation(node)


def _is_elementwise(node: Any) -> bool:
    name = _native_name(node)
    # `max` and `min` are element-wise with two operands, and reductions with one.
    return name in _ELEMENTWISE or (is_pointwise(name.lower()) and name not in ("Max", "Min"))


def _metadata(edge: Edge) -> Any:
    return edge[0]._input_metadata[edge[1]]


def _shortened(edge: Edge, record: Record) -> tuple[Edge, Record]:
    """Skips the nodes that leave a record as it is: copies, casts, and a linear's transpose."""
    while type(edge[0]) is not LEAF:
        name, source = _native_name(edge[0]), edge[0].next_functions[0]
        if name == "T" and isinstance(record, LinearRecord):
            record = record.transposed()
        elif name in _COPIES:
            here, there = _metadata(edge), _metadata(source)
            same = here.device == there.device and wide(here.dtype) == wide(there.dtype)
            if not same or here.dtype.is_complex or there.dtype.is_complex:
                break
        else:
            break
        edge = source
    return edge, record


def _segment(head: Any) -> tuple[list[Any], list[Edge]]:
    """The nodes from `head` back to parameters and sites, and the edges into those."""
    nodes, ends = {head: None}, dict[Edge, None]()
    waiting = [head]
    while waiting:
        for edge in waiting.pop().next_functions:
            node = edge[0]
            if type(node) is LEAF or is_site_node(node):
                ends[edge] = None
            elif node is not None and node not in nodes:
                nodes[node] = None
                waiting.append(node)
    return list(nodes), list(ends)


def _slopes(edge: Edge, nodes: list[Any], ends: list[Edge]) -> tuple[Tensor | None, ...] | None:
    """If the weight depends on each end element by element, the derivative for each."""
    like = _metadata(edge)
    if any(_metadata(one).dtype.is_complex for one in (edge, *ends)):
        return None
    if any(list(_metadata(end).shape) != list(like.shape) for end in ends):
        return None
    outputs, inputs = [GradientEdge(*edge)], [GradientEdge(*end) for end in ends]
    ones = torch.ones(like.shape, dtype=like.dtype, device=like.device)
    slopes = vjp(outputs, inputs, [ones])
    if all(map(_is_elementwise, nodes)):
        return slopes
    # Powers of two pass through such a chain without rounding, and through no other unchanged.
    generator = torch.Generator(like.device).manual_seed(0)
    draws = torch.randint(8, like.shape, generator=generator, device=like.device)
    test = ones * (1 - 2 * (draws % 2)) * 2 ** (draws // 2)
    answers = zip(slopes, vjp(outputs, inputs, [test]), strict=True)
    diagonal = all(slope is None or torch.equal(slope * test, answer) for slope, answer in answers)  # type: ignore[arg-type]
    return slopes if diagonal else None


def _total(records: list[Record], samples: slice) -> Tensor:
    first, *rest = (record.chunk(samples).kept().tensors[0] for record in records)
    return sum(rest, first)


def _is_slow(records: list[Record]) -> bool:
    return any(record.route == SLOW or not isinstance(record, KeptRecord) for record in records)


class Chains:
    """The records of one pass that are on their way to parameters."""

    def __init__(
        self, samples: int, take: Callable[[Tensor, Record], None], streams: CallerStreams | None
    ) -> None:
        self._samples, self._take, self._streams = samples, take, streams
        self._waiting: dict[Any, dict[int, list[Record]]] = {}
        self._hooks: list[Any] = []
        # For each pull that is running, the nodes and the parameters' ids that it may visit.
        self._pulls: list[set[Any]] = []
        # The nodes that a slow rule has fed, and so all that lies behind them.
        self._slowed: set[Any] = set()

    def close(self) -> None:
        for hook in self._hooks:
            hook.remove()
        # The pass holds this object, and a cycle would keep the graph until the next collection.
        self._take = lambda parameter, record: None

    def is_pulling(self, item: Any) -> bool:
        """Whether a node or a parameter's id is visited by a pull, and not by the pass."""
        return any(item in pull for pull in self._pulls)

    def deliver(self, edge: Edge, record: Record) -> None:
        (node, output), record = _shortened(edge, record)
        if type(node) is LEAF:
            if record.route == SLOW:
                record = record.kept()
            self._take(node.variable, record)
            return
        if node not in self._waiting and not is_site_node(node):
            self._hooks.append(node.register_prehook(lambda _: self._reach(node)))
        self._waiting.setdefault(node, {}).setdefault(output, []).append(record)

    def pulled(self, site: Any) -> Tensor | None:
        """The per-sample gradients of a site's output, from its uses as a weight."""
        waiting = self._waiting.pop(site, None)
        if waiting is None:
            return None
        if _is_slow(waiting[0]):
            self._slowed.update(id(node.variable) for node in behind([site]) if type(node) is LEAF)
        return _total(waiting[0], slice(None))

    def is_slowed(self, parameter: Tensor) -> bool:
        return id(parameter) in self._slowed

    def _reach(self, head: Any) -> None:
        if self._streams is None:
            self._pull(head)
        else:
            self._streams.run(self._pull, head)

    def _pull(self, head: Any) -> None:
        if head not in self._waiting or self.is_pulling(head):
            return
        waiting, (nodes, ends) = self._waiting.pop(head), _segment(head)
        reach = {id(node.variable) if type(node) is LEAF else node for node in behind([head])}
        self._pulls.append(reach)
        try:
            found = self._by_element(head, waiting, nodes, ends) or self._in_full(
                head, waiting, nodes, ends
            )
        finally:
            self._pulls.remove(reach)
        for edge, record in zip(ends, found, strict=True):
            if record is not None:
                self.deliver(edge, record)

    def _by_element(
        self, head: Any, waiting: dict[int, list[Record]], nodes: list[Any], ends: list[Edge]
    ) -> list[Record | None] | None:
        """A mask, or any other element-wise function, leaves a record in its factored form."""
        (output, records), *others = waiting.items()
        if others or any(isinstance(record, KeptRecord) for record in records):
            return None
        slopes = _slopes((head, output), nodes, ends)
        if slopes is None:
            return None
        record = merge(records, GHOST)
        return [None if slope is None else record.masked(slope) for slope in slopes]

    def _in_full(
        self, head: Any, waiting: dict[int, list[Record]], nodes: list[Any], ends: list[Edge]
    ) -> list[Record | None]:
        outputs = [GradientEdge(head, output) for output in waiting]
        inputs = [GradientEdge(*end) for end in ends]
        size = sum(torch.Size(_metadata((head, output)).shape).numel() for output in waiting)
        simple = all(_is_elementwise(node) or _native_name(node) in _SIMPLE for node in nodes)
        pull = vectorised_vjp if simple else looped_vjp
        pieces = [
            pull(outputs, inputs, [_total(records, chunk) for records in waiting.values()])
            for chunk in chunks(self._samples, size)
        ]
        kind = SlowRecord if any(map(_is_slow, waiting.values())) else KeptRecord
        return [
            None if parts[0] is None else kind(torch.cat(parts) if parts[1:] else parts[0])
            for parts in zip(*pieces, strict=True)
        ]
