"""The layouts of sites inside compiled graphs, which have no node that a proof could reach."""

from collections import Counter
from collections.abc import Hashable, Iterable
from typing import NamedTuple

from torch import Tensor

from fastdp._engine.parameters import Slot
from fastdp._engine.rows.layouts import SILENT, Layout, Regular
from fastdp._engine.sample_grads.base import SampleGrad
from fastdp.errors import FastDPError


class CompiledSite(NamedTuple):
    """Stands for a site that has no node. Its sample grads come with axis 0 as the rows."""

    key: Hashable  # The same in every step.
    occurrence: int
    shape: tuple[int, ...]
    slot: Slot
    on_data: bool = True

    @property
    def leaves(self) -> tuple[Tensor]:
        return (self.slot.parameter,)


class CompiledSites:
    """Names the compiled sites of one pass as they deliver."""

    def __init__(self) -> None:
        self._counts: dict[Hashable, int] = {}

    def next(self, slot: Slot, sample_grad: SampleGrad, grads: Tensor) -> CompiledSite:
        kind: type = type(sample_grad)
        key = id(slot.parameter), kind, grads.dim()
        self._counts[key] = self._counts.get(key, 0) + 1
        return CompiledSite(key, self._counts[key], grads.shape, slot)


class _Pattern(NamedTuple):
    """A regular layout for any batch: one of `outer` and `inner` is fixed, the other is 0."""

    outer: int
    inner: int

    def fit(self, rows: int, samples: int) -> Regular | None:
        free, rest = divmod(rows, samples * (self.outer or self.inner))
        return None if rest else Regular(0, samples, self.outer or free, self.inner or free)


_BATCH_FIRST, _BATCH_LAST = _Pattern(1, 0), _Pattern(0, 1)


class CompiledLayouts:
    """What the probe has found for the compiled sites of one exact graph.

    Attributes:
        probed: Their layouts, if the probe ran in this step. Otherwise earlier ones are assumed.
    """

    def __init__(self) -> None:
        self.probed: dict[CompiledSite, Layout] | None = None
        self._patterns: dict[Hashable, set[_Pattern]] = {}
        self._zeros: list[Slot] = []
        self._are_settled = False

    def learn(self, layouts: dict[CompiledSite, Layout], slots: Iterable[Slot]) -> bool:
        """Takes this step's layouts. Returns whether they may be assumed for other batches."""
        self.probed, self._are_settled = layouts, True
        uses = Counter(site.slot for site in layouts)
        for site, layout in layouts.items():
            site.slot.shared |= uses[site.slot] > 1
            if layout is SILENT or not isinstance(layout, Regular):
                self._are_settled = False
                continue
            found = {_Pattern(layout.outer, 0), _Pattern(0, layout.inner)}
            # A site that has contradicted itself is left with none, and is probed in every step.
            name = site.key, site.occurrence
            self._patterns[name] = found & self._patterns.get(name, found)
            self._are_settled &= bool(self._patterns[name])
        # A parameter that is all zero, such as a gate, hides what lies before it.
        self._zeros = [slot for slot in slots if not slot.local.any()]
        return self._are_settled

    def can_be_assumed(self) -> bool:
        return self._are_settled and not any(slot.local.any() for slot in self._zeros)

    def layout(self, site: CompiledSite, samples: int) -> Layout:
        """The layout of a site whose pass is running, when it is too late to probe."""
        if samples == 0 or 0 in site.shape:
            return SILENT
        if samples == 1:
            return Regular(0, 1, 1, site.shape[0])
        if self.probed is not None and site in self.probed:
            return self.probed[site]
        patterns = self._patterns.get((site.key, site.occurrence), set())
        if _BATCH_FIRST in patterns and _BATCH_LAST not in patterns:
            # A sample's rows that lay together are taken to stay so.
            patterns = {_BATCH_FIRST}
        fits = set(filter(None, (pattern.fit(site.shape[0], samples) for pattern in patterns)))
        if len(fits) != 1:
            self._are_settled = False
            raise FastDPError(
                f"In the compiled layer of parameter {site.slot.name!r}, the rows "
                f"{list(site.shape)} do not follow a known layout for {samples} samples. Run the "
                "step again, or leave this layer out of torch.compile."
            )
        return fits.pop()
