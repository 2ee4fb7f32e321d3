"""Notices what an ordinary training loop does to `.grad`, and would ruin a private one with.

That is `clip_grad_norm_`, which shrinks the sum but not the noise, and a missing `zero_grad()`.
"""

import math
import warnings

import torch
from torch import Tensor

from fastdp._engine.clipped_sum import ClippedSum, GradStamp, Slot
from fastdp.errors import FastDPError

_SHRUNK = (
    "The gradients were made smaller between backward and step(), as by clip_grad_norm_. They hold "
    "the sum over the batch, with each sample clipped already, so the noise would drown what is "
    "left. Remove that call: max_grad_norm does the clipping."
)
_NOT_CLEARED = (
    "The gradients still hold the last step's noisy gradient, which would join this step's sum. "
    "Call optimizer.zero_grad() after each step()."
)
# Rounding a product to bf16 can change a norm by this much.
_ROUNDING = 2.0**-7


def _norm(slot: Slot) -> Tensor:
    assert slot.grad is not None
    dtype = torch.promote_types(slot.grad.dtype, torch.float32)
    return torch.linalg.vector_norm(slot.grad, dtype=dtype)


class Leftovers:
    """Warns of either mistake, or refuses it if `is_strict`.

    A leftover acts on every step and all parameters. So after a first step in which nothing touched
    any gradient, one small gradient serves as the witness, and no value is read unless it changes.
    """

    def __init__(self, clipped: ClippedSum) -> None:
        self._sum, self.is_strict = clipped, False
        self._witness: Slot | None = None
        self._written: list[tuple[Slot, GradStamp, Tensor]] = []
        self._is_noisy = False
        self._noisy: tuple[Slot, GradStamp] | None = None

    def note_written(self, *_: object) -> None:
        """Call it when a backward has added to the sum."""
        slots = self._sum.slots if self._witness is None else [self._witness]
        self._written = [
            (slot, GradStamp(grad), _norm(slot))
            for slot in slots
            if (grad := slot.stored.grad) is not None and not grad.is_sparse
        ]

    def note_releasing(self) -> None:
        """Call it before `.grad` gets its noise, which Ctrl-C could follow at any point."""
        self._is_noisy, self._noisy = True, None

    def note_noisy(self) -> None:
        """Call it when `.grad` has had its noise, and again when the optimizer has used it."""
        self._is_noisy, slot = True, self._witness
        grad = None if slot is None else slot.stored.grad
        self._noisy = None if slot is None or grad is None else (slot, GradStamp(grad))

    def note_cleared(self) -> None:
        self._is_noisy, self._written = False, []

    def check(self) -> None:
        """Call it before the sum is added to or stepped on."""
        if self._is_noisy:
            if self._holds_noisy_gradient():
                self._report(_NOT_CLEARED, self.is_strict)
            self._is_noisy = False
        if self._written:
            written, self._written = self._written, []
            self._check_not_shrunk([one for one in written if one[0].stored.grad is not None])

    def _holds_noisy_gradient(self) -> bool:
        slots = [slot for slot in self._sum.slots if slot.stored.grad is not None]
        if slots and self._noisy is not None:
            witness, stamp = self._noisy
            if witness.stored.grad is not None and not stamp.matches(witness.stored.grad):
                return False  # They were zeroed in place. To read them would wait for a GPU.
        return not all(slot.is_cleared() for slot in slots)

    def _check_not_shrunk(self, written: list[tuple[Slot, GradStamp, Tensor]]) -> None:
        is_touched = not all(stamp.matches(slot.stored.grad) for slot, stamp, _ in written)
        if not written or (self._witness is not None and not is_touched):
            return
        # Values are compared in the first step anyway: CUDA's list ops may not count as writes.
        device = written[0][2].device
        both = [norm.to(device) for slot, _, then in written for norm in (then, _norm(slot))]
        pairs = torch.stack(both).view(-1, 2).tolist()
        ratios = [now / then for then, now in pairs if 0 < then < math.inf]
        live = [slot for (slot, _, _), (then, _) in zip(written, pairs, strict=True) if then > 0]
        is_touched |= any(abs(ratio - 1) > 1e-5 for ratio in ratios)
        self._witness = None if is_touched else min(live, key=_size, default=None)
        shrunk = [ratio for ratio in ratios if 0 < ratio < 1 - _ROUNDING]
        if shrunk:
            # A mask or a clamp may be meant. One factor for all is what `clip_grad_norm_` does.
            is_scaled = max(ratios) <= min(ratios) * (1 + 2 * _ROUNDING)
            if is_scaled and self.is_strict:
                self._sum.invalidate("was scaled down before its noise")
            self._report(_SHRUNK, is_scaled and self.is_strict)

    @staticmethod
    def _report(message: str, refuse: bool) -> None:
        if refuse:
            raise FastDPError(message)
        warnings.warn(message, stacklevel=2)


def _size(slot: Slot) -> int:
    return slot.stored.numel()
