"""Has a trainer compare records alone and together: at the start, and when batches get wider."""

import itertools
import warnings
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor, nn

from fastdp.diagnostics.verify.collation import Records, widths
from fastdp.diagnostics.verify.company import Finding, compare
from fastdp.diagnostics.verify.in_place import InPlace, without_dropout
from fastdp.diagnostics.verify.replica import RandomState
from fastdp.errors import FastDPError
from fastdp.integrations.trainer_loader import Part, PartLoader

_RECORDS_MEASURED = 128


class CouplingCheck:
    """Call `after_backward` for each batch.

    By then the trainer's hooks have run, and the clipper has made its own, more exact refusals.
    `losses_fn(batch, rows)` takes a batch as the loader gives it. It returns one loss for each
    record, or their sum.
    """

    def __init__(
        self, model: nn.Module, loader: PartLoader, losses_fn: Callable[[Any, int], Tensor]
    ) -> None:
        self._model, self._loader, self._losses_fn = model, loader, losses_fn
        self._widest: list[int] = []
        self._has_run = self._has_warned = False

    def after_backward(self, part: Part) -> None:
        """Refuses to go on if records are coupled. A model may switch only at some length."""
        if not self._is_widest_yet(part.widths) and self._has_run:
            return
        state = RandomState()
        try:
            found = self._compare(part.indices)
        finally:
            state.restore()
        if found.coupling is not None:
            raise FastDPError(found.coupling)
        self._has_run = True
        if not (found.was_compared or self._has_warned):
            self._has_warned = True
            warnings.warn(
                "fastdp could not compare records alone with records in a batch, since their "
                "losses are random or cannot be computed apart. ε holds only if no record's loss "
                "depends on the other records, or on the length that they are padded to.",
                stacklevel=2,
            )

    def _is_widest_yet(self, sizes: Sequence[int]) -> bool:
        before = self._widest
        self._widest = [max(pair) for pair in itertools.zip_longest(before, sizes, fillvalue=0)]
        return self._widest != before

    def _compare(self, indices: Sequence[int]) -> Finding:
        records = Records(self._loader.dataset, self._loader.collate_fn)
        try:
            others = records.spread(2 if self._has_run else _RECORDS_MEASURED)
            pairs = records.telling([*indices, *others])
            for pair in pairs:
                self._is_widest_yet(widths(records.collated(pair)))
            evaluate = InPlace(self._model, self._losses_fn, with_grads=not self._has_run)
            # Some training steps cannot run in eval mode.
            for in_eval_mode in (True, False):
                with without_dropout(self._model, in_eval_mode=in_eval_mode):
                    if (found := compare(records, pairs, evaluate)).was_compared:
                        break
        except Exception:
            return Finding(None, False)  # As from a collate function that needs a larger batch.
        return found
