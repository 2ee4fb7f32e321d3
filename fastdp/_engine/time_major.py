"""A scalar `loss.backward()` for a model whose input is `[T, B, ...]`.

The loss's terms may have the samples on any axis, or folded with the time steps. Each way is tried,
and the one is taken that the proof carries back to the samples' axis of the first layer.
"""

import math
import weakref
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

from torch import Tensor

from fastdp._engine import graph
from fastdp._engine.loss_terms import refusal
from fastdp._engine.parameters import Slots
from fastdp._engine.rows.layouts import SILENT, Layout, Regular
from fastdp._engine.rows.proof import Proof, by_record
from fastdp._engine.rows.tally import Tally
from fastdp._engine.scalar_loss import Batch, ScalarObjective
from fastdp._torch_compat import nodes

# For each clipper, the samples' axis at a first layer, as batches with T ≠ B have shown it.
_known_axes = weakref.WeakKeyDictionary[Slots, dict[Hashable, int]]()


def _possible_runs(shape: Sequence[int], samples: int) -> list[int]:
    runs = [math.prod(shape[axis + 1 :]) for axis, size in enumerate(shape) if size == samples]
    if shape and not shape[0] % samples:
        runs += [math.prod(shape[1:]), math.prod(shape) // samples]
    return list(dict.fromkeys(runs))


class TimeMajorObjective(ScalarObjective):
    """A scalar loss whose samples are the second axis of the model's first tensor argument."""

    is_regular = False

    @staticmethod
    def batch_of(inputs: list[Tensor], outputs: list[Tensor]) -> Batch:
        first = next((tensor for tensor in inputs if tensor.dim()), None)
        if first is None or first.dim() < 2:
            return Batch(None)
        return Batch(first.shape[1])

    def __init__(self, root: Tensor, samples: int, seed: float, slots: Slots) -> None:
        super().__init__(root, samples, seed, slots)
        self._runs: dict[graph.Edge, int | None] = {}
        self._known_axes = _known_axes.setdefault(slots, {})

    def run_length_or_none(self, term: graph.Edge, shape: Sequence[int]) -> int | None:
        if term not in self._runs:
            runs = _possible_runs(shape, self.records)
            if len(runs) > 1 and len(runs := [run for run in runs if self._fits(term, run)]) != 1:
                cause = "several axes" if runs else "no axis"
                raise refusal(
                    f"{cause} of its terms, of shape {list(shape)}, could be traced to the "
                    "samples of the model's input, which are its second axis"
                )
            self._runs[term] = runs[0] if runs else None
        return self._runs[term]

    def run_length(self, term: graph.Edge, shape: Sequence[int]) -> int:
        return self.run_length_or_none(term, shape) or super().run_length(term, shape)

    def _fits(self, term: graph.Edge, run: int) -> bool:
        proof = Proof(self, None, (), seeds=[(term, by_record(self, run))])
        states: dict[Any, Any] = {site: one for site, one in proof.sites.items() if site.on_data}
        tally = Tally(states.values(), self.samples, ())
        if not all(map(tally.is_proved, states.values())):
            return False
        layouts = {site: tally.layout(state, site.shape) for site, state in states.items()}
        return self._has_samples_axis(layouts)

    def _has_samples_axis(self, layouts: Mapping[Any, Layout | None], learns: bool = False) -> bool:
        """Whether the first layer's samples lie on an axis that may be the input's second."""
        live = (site for site, layout in layouts.items() if layout is not SILENT)
        if (first := min(live, key=nodes.creation_order, default=None)) is None:
            return False
        layout = layouts[first]
        if not (isinstance(layout, Regular) and layout.one_row_each):
            return False
        if first.shape[: first.row_axes].count(self.samples) > 1:
            return self._known_axes.get(first.key, layout.axis) == layout.axis
        if learns:
            self._known_axes[first.key] = layout.axis
        return True

    def check_anchor(self, anchored: set[Hashable]) -> None:
        sites = (site for site in self.survey.sites if site not in self.common_terms)
        layouts = {site: site.layout for site in sites if site.on_data}
        if self.unit_of is None and layouts and not self._has_samples_axis(layouts, learns=True):
            raise refusal(
                "the first trainable layer does not have the samples on an axis of their own, so "
                "nothing tells which of its terms belong to which sample"
            )
