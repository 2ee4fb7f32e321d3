"""The sum of the clipped gradients, which knows its sensitivity.

`fastdp.privacy` sees nothing else of how gradients are clipped. The sum lives in `.grad`. Behind
the `.grad` of a 16-bit parameter there is an fp32 tensor, since 16 bits would lose small samples.
"""

import contextlib
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from fastdp._engine.clip_functions import ADAPTIVE, ClipFunction
from fastdp._engine.hooks import BackwardHooks
from fastdp._engine.parameters import GradStamp, Slot, Slots
from fastdp._engine.phases import Phases
from fastdp._engine.sample_grads import list_ops
from fastdp._engine.sample_grads.base import SampleGrad
from fastdp._engine.sites import autocast
from fastdp._torch_compat.runtime import below_autograd
from fastdp._torch_compat.tensors import foreach_copy_
from fastdp.errors import FastDPError
from fastdp.kernels.numerics import wide


def _copy_all(pairs: Iterable[tuple[Tensor, Tensor]]) -> None:
    """Copies the second of each pair into the first. Pairs that are alike share a few launches."""
    alike: dict[Hashable, list[tuple[Tensor, Tensor]]] = {}
    for target, source in pairs:
        kinds = target.device, source.device, target.dtype, source.dtype
        alike.setdefault((kinds, target.stride() == source.stride()), []).append((target, source))
    for group in alike.values():
        targets, sources = zip(*group, strict=True)
        foreach_copy_(targets, sources)
        # CUDA's list ops may leave the versions as they were.
        torch.autograd.graph.increment_version(targets)


class PartialSum(NamedTuple):
    """A sum that was taken out of `.grad`. Its sensitivity goes with it."""

    grads: Mapping[Slot, Tensor] = {}
    sensitivity: float = 0.0


class ClippedSum:
    """Σᵢ cᵢgᵢ over the backward calls since the gradients were last cleared.

    Adding or removing one sample moves it by at most `sensitivity`. A part of it for which that
    is in doubt is *invalid*, and `check` refuses it until it has been cleared.

    Attributes:
        slots: The parameters that it is for.
        refresh: Checks the model as it is now, and brings `slots` up to date.
        is_attached: False once the clipper has been removed.
        is_being_applied: True while an optimizer steps on the sum that it has added noise to.
        is_unreleased: True from a backward call until its sum has had noise.
        keeper: What must account every step, if anything must. It lives as long as the model.
    """

    def __init__(
        self, slots: Slots, clip_function: ClipFunction, phases: Phases, refresh: Callable[[], None]
    ) -> None:
        self.slots, self.phases, self.refresh = slots, phases, refresh
        self.hooks = BackwardHooks()
        self.is_attached, self.is_being_applied = True, False
        self.is_unreleased = False
        self.keeper: object = None
        self._clip_function = clip_function
        # The largest bound of any backward call since the last release.
        self._largest_bound = 0.0
        self._has_optimizer = False
        self._unrounded: dict[Slot, tuple[Tensor, GradStamp]] = {}
        # With the reason, as the end of a sentence that starts "The gradient of parameter p".
        self._invalid: dict[Slot, str] = {}

    # For the optimizer.

    @property
    def sensitivity(self) -> float:
        """The clipper's bound, or a larger one that it has had for a part of this sum."""
        return max(self._largest_bound, self._clip_function.bound)

    @property
    def clipping(self) -> str:
        return self._clip_function.kind

    @property
    def has_adaptive_bound(self) -> bool:
        return self._clip_function.kind == ADAPTIVE

    def reset_sensitivity(self) -> None:
        """Makes it the present bound. What was clipped to a larger one becomes invalid."""
        if self._largest_bound > self._clip_function.bound:
            self.invalidate("was clipped to a larger bound than the DPOptimizer starts with")
        self._largest_bound = 0.0 if self._is_empty() else self._clip_function.bound
        self._has_optimizer = True

    def _is_empty(self) -> bool:
        return all(slot.stored.grad is None for slot in self.slots)

    def invalidate(self, reason: str, slots: Iterable[Slot] | None = None) -> None:
        """Has `check` refuse the present gradients of `slots`, by default all, unless cleared."""
        for slot in self.slots if slots is None else slots:
            if slot.grad is not None:
                self._invalid[slot] = reason

    def check(self) -> None:
        """Raises if an invalid gradient has not been cleared."""
        for slot, reason in self._invalid.items():
            if not slot.is_cleared():
                raise FastDPError(
                    f"The gradient of parameter {slot.name!r} {reason}. Call zero_grad() first."
                )
        self._invalid.clear()

    def require_released(self, reason: str) -> None:
        """Raises if `.grad` still holds a sum that has had no noise."""
        if self.is_unreleased:
            self.invalidate(reason)
            self.is_unreleased = False
        self.check()

    def set_aside(self) -> PartialSum:
        """Takes the sum out of `.grad`, where `zero_grad()` would clear it, and returns it."""
        self.check()
        taken = {slot: grad for slot in self.slots if (grad := slot.stored.grad) is not None}
        for slot in taken:
            slot.stored.grad = None
        return PartialSum(taken, self._largest_bound)

    def restore(self, taken: PartialSum) -> None:
        """Puts back what `set_aside` returned."""
        self.is_unreleased |= bool(taken.grads)
        self._largest_bound = max(self._largest_bound, taken.sensitivity)
        for slot, grad in taken.grads.items():
            slot.stored.grad = grad

    def note_zeroed(self) -> None:
        """Call it after `.grad` was zeroed in place, which on CUDA may leave the versions alone."""
        grads = (slot.stored.grad for slot in self.slots)
        torch.autograd.graph.increment_version([grad for grad in grads if grad is not None])

    def release(self, add_noise: Callable[[dict[Slot, Tensor]], None]) -> None:
        """Hands the sum to `add_noise`, to change in place, and leaves the result in `.grad`.

        Every trainable parameter has a sum, in at least fp32, whether or not a sample reached it.
        """
        trainable = [slot for slot in self.slots if slot.stored.requires_grad]
        with self.writing():
            totals = {}
            for slot in trainable:
                total = self.total(slot)
                if total is None:
                    total = torch.zeros_like(slot.local, dtype=wide(slot.stored.dtype))
                totals[slot] = total
            with below_autograd():
                add_noise(totals)
            self.publish(totals, final=True)
        for slot in self.slots:
            if not slot.stored.requires_grad:
                # A sum from before it was frozen has no noise, and the optimizer would apply it.
                slot.stored.grad = None
        self.is_unreleased = False
        self._largest_bound = 0.0

    def apply(self, update: Callable[[], object]) -> None:
        """Runs `update`, which changes the weights by the released sum."""
        self.is_being_applied = True
        try:
            update()
        finally:
            self.is_being_applied = False
            autocast.forget()

    # For the backward pass.

    def begin_batch(self, records: int) -> None:
        """Call it before a batch adds anything. A hook may refuse the batch."""
        self.is_being_applied = False  # Ctrl-C can leave it set.
        self.hooks.before_writing(records)
        self.is_unreleased = True
        if not self._has_optimizer and self._is_empty():
            self._largest_bound = 0.0  # Such as that of a trial run, which has been cleared.
        self._largest_bound = self.sensitivity

    @contextlib.contextmanager
    def writing(self) -> Iterator[None]:
        """Makes the sum invalid if the block fails."""
        try:
            yield
        except BaseException:
            self.invalidate("was left half written by a call that failed")
            raise

    def add(self, sample_grads: dict[Slot, SampleGrad], factors: list_ops.Factors) -> None:
        """Adds Σ cᵢgᵢ for each parameter, and empties `sample_grads` to free them as it goes."""
        for hook in self.hooks.adding:
            hook(sample_grads, factors)
        list_ops.add_clipped(sample_grads, factors, self._so_far, self._set, self.phases)

    def fill_with_zeros(self, slots: Iterable[Slot]) -> None:
        """Gives a sum of zero to the parameters that have none, such as after an empty batch."""
        for slot in slots:
            if slot.stored.grad is None and slot.stored.requires_grad:
                slot.grad = torch.zeros_like(slot.local)

    def total(self, slot: Slot) -> Tensor | None:
        """One parameter's sum in at least fp32, to be changed in place and then published."""
        grad, held = slot.grad, self._unrounded.pop(slot, None)
        if grad is None:
            return None
        if grad.is_sparse:
            grad = grad.to_dense()
        if held is not None and held[1].matches(grad):
            # Writes through `.data` leave the version as it was, so the values are compared too.
            total = held[0].to(grad.device)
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
                self._unrounded[slot] = total, GradStamp(grad)

    # Where `add` finds a sum and leaves it. A sharded model has them elsewhere.
    _so_far = total
    _set = publish
