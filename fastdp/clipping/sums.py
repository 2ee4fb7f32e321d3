"""The clipped sums: `.grad` itself, or an fp32 tensor behind the `.grad` of a 16-bit parameter."""

import contextlib
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from fastdp.clipping import batching
from fastdp.clipping.phases import Phases
from fastdp.clipping.records import Record
from fastdp.clipping.slots import Slot
from fastdp.errors import FastDPError
from fastdp.kernels.numerics import wide


class _Unrounded(NamedTuple):
    total: Tensor
    grad: Tensor
    version: int


def _copy_all(pairs: Iterable[tuple[Tensor, Tensor]]) -> None:
    """Copies the second of each pair into the first. Pairs that are alike share a few launches."""
    alike: dict[Hashable, list[tuple[Tensor, Tensor]]] = {}
    for target, source in pairs:
        kinds = target.device, source.device, target.dtype, source.dtype
        alike.setdefault((kinds, target.stride() == source.stride()), []).append((target, source))
    for group in alike.values():
        targets, sources = zip(*group, strict=True)
        torch._foreach_copy_(targets, sources)
        # CUDA's list ops may leave the versions as they were.
        torch.autograd.graph.increment_version(targets)


class GradientSums:
    def __init__(self, phases: Phases) -> None:
        self._phases = phases
        # Is shown the records and the factors of everything that is added.
        self.tap: Callable[[dict[Slot, Record], Tensor], None] | None = None
        self._unrounded: dict[Slot, _Unrounded] = {}
        # Gradients that must be cleared before they are used, each with the reason.
        self._tainted: dict[Slot, str] = {}

    def taint(self, slots: Iterable[Slot], reason: str) -> None:
        for slot in slots:
            if slot.grad is not None:
                self._tainted[slot] = reason

    def check(self) -> None:
        for slot, reason in self._tainted.items():
            grad = slot.grad
            if grad is not None and grad.to_dense().any():
                raise FastDPError(
                    f"The gradient of parameter {slot.name!r} {reason}. Call zero_grad() first."
                )
        self._tainted.clear()

    @contextlib.contextmanager
    def writing(self, slots: Iterable[Slot]) -> Iterator[None]:
        """If the block fails, the sums of `slots` are refused until they are cleared."""
        try:
            yield
        except BaseException:
            self.taint(slots, "was left half written by a call that failed")
            raise

    def total(self, slot: Slot) -> Tensor | None:
        """The sum so far in the wide dtype, to be changed in place and then published."""
        grad, held = slot.grad, self._unrounded.pop(slot, None)
        if grad is None:
            return None
        if grad.is_sparse:
            grad = grad.to_dense()
        if held is not None and held.grad is grad and held.version == grad._version:
            # Writes through `.data` leave the version as it was, so the values are compared too.
            total = held.total.to(grad.device)
            return torch.where(total.to(grad.dtype) == grad, total, grad).to(wide(grad.dtype))
        return grad if grad.itemsize >= 4 else grad.float()

    def publish(self, totals: Mapping[Slot, Tensor], *, final: bool = False) -> None:
        """Makes each total its parameter's `.grad`. Unless `final`, more may be added to them."""
        copies: list[tuple[Slot, Tensor, Tensor]] = []
        for slot, total in totals.items():
            grad = slot.grad
            if total is grad:
                continue
            like = slot.local
            if total.dtype == like.dtype and total.stride() == like.stride():
                slot.grad = total
                continue
            # Fused optimizers need a gradient that is laid out like its parameter.
            if grad is None or grad.is_sparse:
                slot.grad = torch.empty_like(like)
                # A sharded gradient wraps a view of what it was given.
                grad = slot.grad
                assert grad is not None
            copies.append((slot, grad, total))
        _copy_all((grad, total) for _, grad, total in copies)
        for slot, grad, total in copies:
            if total.dtype != grad.dtype and not final:
                self._unrounded[slot] = _Unrounded(total, grad, grad._version)

    # Where `add` finds a sum and leaves it. A sharded model has them elsewhere.
    _so_far = total
    _set = publish

    def start(self, slots: Iterable[Slot]) -> None:
        """Gives a sum of zero to the parameters that have none, such as after an empty batch."""
        for slot in slots:
            if slot.stored.grad is None and slot.stored.requires_grad:
                slot.grad = torch.zeros_like(slot.local)

    def add(self, records: dict[Slot, Record], factors: Tensor) -> None:
        """Adds Σ cᵢgᵢ to each parameter's sum, and empties `records` to free them as it goes."""
        if self.tap is not None:
            self.tap(records, factors)
        batching.add_clipped(records, factors, self._so_far, self._set, self._phases)
