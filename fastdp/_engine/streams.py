"""Keeps a backward call's work on the CUDA streams of its caller.

Autograd runs each node, with its hooks, on the stream that was current when the node was made. A
parameter's node may date from long before, as from wrapping the model in DDP on a side stream. And
autograd orders two streams only where a gradient passes between them, which a sample grad does not.
"""

from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import torch
from torch import Tensor

from fastdp._engine.graph import Edge
from fastdp._engine.sample_grads.base import SampleGrad
from fastdp._engine.sites.contract import Receiver, SiteNode, Visit, Work

Result = TypeVar("Result")


class CallerStreams:
    """Remembers the current stream of each of some GPUs, and runs functions on those streams."""

    def __init__(self, devices: Iterable[int]) -> None:
        self._own = {index: torch.accelerator.current_stream(index) for index in devices}
        # The other streams that have handed tensors over.
        self._lenders: set[torch.Stream] = set()

    @classmethod
    def of(cls, devices: Iterable[torch.device]) -> "CallerStreams | None":
        """Makes one for the GPUs among `devices`, or returns None if there is none."""
        if not torch.cuda.is_initialized():
            return None
        indices = {device.index for device in devices if device.type == "cuda"}
        return cls(indices) if indices else None

    def run(self, function: Callable[..., Result], *args: Any, lends: bool = True) -> Result:
        """Calls `function` on these streams. If `lends`, it may use the current ones' tensors."""
        # `torch.cuda.current_stream` builds a Python object, which takes as long as a launch.
        current = torch.accelerator.current_stream
        others = [now for index, own in self._own.items() if (now := current(index)) != own]
        if not (others or self._lenders):
            return function(*args)
        if lends:
            self._lenders.update(others)
            for other in others:
                _wait(self._beside(other), other)
        _make_current([self._beside(other) for other in others])
        try:
            return function(*args)
        finally:
            _make_current(others)
            self.give_back()

    def give_back(self) -> None:
        """Makes the lenders wait, since they may reuse a tensor's memory as soon as it is freed."""
        for lender in list(self._lenders):
            _wait(lender, self._beside(lender))

    def _beside(self, other: torch.Stream) -> torch.Stream:
        return self._own[other.device_index]


def _wait(later: torch.Stream, earlier: torch.Stream) -> None:
    """Orders two streams on the device. The host does not wait."""
    waiting, awaited = (
        torch.cuda.Stream(
            stream_id=one.stream_id, device_index=one.device_index, device_type=one.device_type
        )
        for one in (later, earlier)
    )
    waiting.wait_stream(awaited)


def _make_current(streams: list[torch.Stream]) -> None:
    # Setting a stream also sets the device.
    with torch.cuda.device(torch.cuda.current_device()):
        for stream in streams:
            torch.accelerator.set_stream(stream)


class OnCallerStreams:
    """Wraps a pass, so that it runs on `streams` wherever autograd calls it."""

    def __init__(self, receiver: Receiver, streams: CallerStreams) -> None:
        self._receiver, self._run, self.last = receiver, streams.run, receiver.last

    def visit(self, site: SiteNode, grads: Tensor | None) -> Visit:
        return self._run(self._receiver.visit, site, grads)

    def postpones(self, site: SiteNode, work: Work, tensors: tuple[Tensor, ...]) -> bool:
        return self._run(self._receiver.postpones, site, work, tensors)

    def passes_on(self, site: SiteNode) -> bool:
        return self._receiver.passes_on(site)

    def deliver(self, edge: Edge, sample_grad: SampleGrad) -> None:
        self._run(self._receiver.deliver, edge, sample_grad)

    def deliver_compiled(self, parameter: Tensor, sample_grad: SampleGrad, grads: Tensor) -> None:
        self._run(self._receiver.deliver_compiled, parameter, sample_grad, grads)

    def arrive(self, parameter_id: int, grad: Tensor | None) -> None:
        self._run(self._receiver.arrive, parameter_id, grad, lends=False)
