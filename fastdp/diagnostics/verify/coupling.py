"""Changes some samples of a batch, and watches the others and the model."""

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastdp.diagnostics.magnitudes import norm
from fastdp.diagnostics.verify.batches import Batch, Field
from fastdp.diagnostics.verify.replica import RandomState, Replica, same


def differ(losses: Tensor, others: Tensor, tolerance: float, scale: Tensor) -> bool:
    """Whether two sets of losses differ. `scale`, the batch's losses, sets the floor near zero."""
    floor = tolerance * float(scale.nan_to_num(0, 0, 0).abs().median())
    return not torch.allclose(losses.flatten(), others.flatten(), tolerance, floor, equal_nan=True)


def _packing(rows: Tensor, owners: Tensor) -> Tensor:
    """Bool `[n]`: the entries of a packed field that may say where records start, and must stay."""
    if rows.is_floating_point():
        return torch.zeros_like(owners, dtype=torch.bool)
    starts = torch.cat([owners.new_ones(1), owners.diff()]) != 0
    steps = rows.cpu().long().diff(dim=0)[~starts[1:]]
    # Segment numbers, or positions.
    is_counter = bool((steps == 0).all() or (steps == 1).all())
    return starts | is_counter


class _Outcome(NamedTuple):
    losses: Tensor
    grads: dict[str, Tensor]  # Of the kept samples' losses.
    written: dict[str, Tensor]
    random: RandomState


class CouplingSearch:
    """Looks for a change to some samples that moves the others, or that the model stores."""

    def __init__(
        self, replica: Replica, batch: Batch, tolerance: float, ignore_index: int, backward: bool
    ) -> None:
        self._replica, self._batch, self._tolerance = replica, batch, tolerance
        self._ignore_index, self._backward = ignore_index, backward
        self._generator = torch.Generator().manual_seed(0)
        # Dicts as ordered sets: the changes that moved other samples, and the tensors written.
        self.causes: dict[str, None] = {}
        self.written: dict[str, None] = {}
        self.trials = 0
        self.used_eval_mode = self._draws_follow_data = False

    def run(self) -> None:
        self._search()
        # The kept samples may then have got other random numbers, even where as many were drawn.
        if self._draws_follow_data:
            self.causes, self.trials = {}, 0
            self.used_eval_mode, self._draws_follow_data = True, False
            with self._replica.in_eval_mode():
                self._search()
        if self._draws_follow_data:
            self.causes, self.trials = {}, 0

    def _search(self) -> None:
        for parity in (0, 1):
            kept = torch.arange(self._batch.samples, device="cpu") % 2 == parity
            before = self._outcome(self._batch.data, kept)
            for change, data in self._changes(kept):
                # A changed batch may be one that the model rejects, which shows nothing.
                with contextlib.suppress(RuntimeError, ValueError, LookupError, AssertionError):
                    self._try(change, data, kept, before)
                    self.trials += 1

    def _try(self, change: str, data: Any, kept: Tensor, before: _Outcome) -> None:
        after = self._outcome(data, kept)
        for name in {**before.written, **after.written}:
            if not same(before.written.get(name), after.written.get(name)):
                self.written[name] = None
        if after.random != before.random:
            self._draws_follow_data = True
        elif self._moved(before, after, kept):
            self.causes[change] = None

    def _outcome(self, data: Any, kept: Tensor) -> _Outcome:
        losses = self._replica.losses(data).flatten()
        written, state = self._replica.written(), RandomState()
        grads = self._replica.gradients(losses[kept].sum()) if self._backward else {}
        return _Outcome(losses.detach().cpu(), grads, written, state)

    def _moved(self, before: _Outcome, after: _Outcome, kept: Tensor) -> bool:
        if differ(before.losses[kept], after.losses[kept], self._tolerance, before.losses):
            return True
        # One non-finite sample spoils the ordinary gradient, and then this comparison is false.
        change = norm(grad - after.grads[name] for name, grad in before.grads.items())
        return self._tolerance * norm(before.grads.values()) < change < float("inf")

    def _changes(self, kept: Tensor) -> Iterator[tuple[str, Any]]:
        for field in self._batch.fields:
            if not isinstance(field.value, Tensor) or field.value.layout != torch.strided:
                continue
            old, unchanged = field.value.detach().movedim(field.axis, 0), kept
            shape = old.shape
            if field.owners is not None:
                old = old.flatten(0, field.owners.dim() - 1)
                unchanged = kept[field.owners.flatten()] | _packing(old, field.owners.flatten())
            for change, changed in self._variants(field, old) if old.numel() else ():
                new = changed.to(old.dtype, copy=True)
                new[unchanged] = old[unchanged]
                if not same(new, old):
                    data = self._batch.replace(
                        field.name, new.reshape(shape).movedim(0, field.axis)
                    )
                    yield f"{change} in {field.name}", data
        if self._batch.owners is None:
            first = int(kept.nonzero()[0])
            yield "other data", self._batch.take([i if on else first for i, on in enumerate(kept)])

    def _variants(self, field: Field, old: Tensor) -> Iterator[tuple[str, Tensor]]:
        """Yields changed fields. All but ignored labels keep to the field's range or zero."""
        draws = torch.rand(old.shape, generator=self._generator, device="cpu")
        if old.is_floating_point():
            draws = draws.to(old.device)
            finite = old.nan_to_num(0, 0, 0)
            yield "other values", finite.min() * (1 - draws**2) + finite.max() * draws**2
        else:
            picks = (draws.double() * old.numel()).long().clamp(max=old.numel() - 1)
            yield "other values", old.take(picks.to(old.device))
        fills = {"padding": 0}
        if old.dtype in (torch.int32, torch.int64):
            # On a GPU, an index out of range ends the process instead of raising.
            named = any(word in field.name.lower() for word in ("label", "target"))
            if old.is_cpu or named or (old == self._ignore_index).any():
                fills["ignored labels"] = self._ignore_index
            if old.dim() == 1:
                yield "shorter lengths", torch.where(old > 0, (old + 1) // 2, old)
        for change, fill in fills.items():
            new = old.clone()
            (new[:, (new.shape[1] + 1) // 2 :] if new.dim() > 1 else new).fill_(fill)
            yield change, new
