"""`fastdp.NormReport`: the per-sample norms of many batches, to choose a bound from."""

import math
import numbers
import os
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor

from fastdp._engine.backward import Measured, PreparedBackward
from fastdp._engine.clip_functions import AUTOMATIC, PER_LAYER
from fastdp.diagnostics.handles import core_of, look_at
from fastdp.diagnostics.norms import report_views
from fastdp.diagnostics.norms.sample_norms import NOT_PRIVATE, last_measured, sample_norms
from fastdp.diagnostics.norms.sketch import Sketch
from fastdp.errors import FastDPError
from fastdp.ops.checks import positive

_QUANTILES = (0.0, 0.1, 0.25, 0.5, 0.75, 0.9, 0.99, 1.0)
_SUGGESTED_FOR = (0.9, 0.5, 0.1)


def _fraction(name: str, value: float) -> float:
    if not isinstance(value, numbers.Real) or isinstance(value, bool):
        raise TypeError(f"{name} must be a number, not {type(value).__name__}")
    if not 0 <= value <= 1:
        raise ValueError(f"{name} must be between 0 and 1, not {value}")
    return float(value)


class NormReport:
    """Gathers per-sample norms in memory that does not grow with their number. Print it.

    Its figures are not private. Quantiles and bounds are at most 1% above the exact ones.

    Args:
        clipper: A `Clipper` or what holds one, as for `fastdp.profile`.

    Raises:
        FastDPError: If a figure is asked for before any finite norm has been added.

    Example:
        >>> model = nn.Linear(2, 1, bias=False)
        >>> x = torch.tensor([[3.0, 4.0], [0.0, 0.5]])  # Each row is also its gradient.
        >>> report = fastdp.NormReport(fastdp.Clipper(model, max_grad_norm=1.0))
        >>> report.add(model(x))
        >>> report.clipped_fraction(), round(report.quantile(1.0), 2)
        (0.5, 5.0)
    """

    def __init__(self, clipper: Any) -> None:
        self._core = core_of(clipper)
        self._norms, self._least_bounds = Sketch(), Sketch()
        self._batches = self._non_finite = self._clipped = 0
        self._bound = math.inf
        # By layer: its shares of the samples' squared norms, added up.
        self._shares: defaultdict[str, float] = defaultdict(float)

    def add(self, losses: Any, keep: Tensor | None = None) -> None:
        """Takes the norms of a batch without training: no `.grad` is written.

        `losses` and `keep` are as for `Clipper.backward`, or `losses` is a scalar that
        `loss.backward()` would accept.
        """
        measured = look_at(self._core, losses, keep, PreparedBackward.norms)
        if measured is not None and not self._core.clips:
            measured = measured._replace(bound=math.inf)
        self._gather(measured)

    def add_last_backward(self) -> None:
        """Takes the norms that training has just found, at no further pass."""
        self._gather(last_measured(self._core))

    def _gather(self, measured: Measured | None) -> None:
        if measured is not None:
            each = sample_norms(self._core, measured)
            norms, least = each.norms[each.finite], each.least_bounds[each.finite]
            self._norms.add(norms)
            self._least_bounds.add(least.clamp(max=torch.finfo(least.dtype).max))
            self._non_finite += int(each.non_finite.sum())
            self._clipped += int((least > measured.bound).sum())
            self._bound = measured.bound
            if each.squares:
                squares = torch.stack(list(each.squares.values()))[:, each.finite].cpu().double()
                shares = (squares / squares.sum(0)).nansum(1).tolist()
                for slot, share in zip(each.squares, shares, strict=True):
                    self._shares[slot.layer] += share
        self._batches += 1

    @property
    def samples(self) -> int:
        """How many samples it has seen, padding aside. Other figures leave out the non-finite."""
        return self._norms.count + self._non_finite

    @property
    def non_finite(self) -> int:
        return self._non_finite

    def _check_filled(self) -> None:
        if not self._norms.count:
            raise FastDPError("The report has no finite norm yet: add() a batch first.")

    def quantile(self, q: float) -> float:
        """The norm that a fraction `q` of the samples do not exceed."""
        q = _fraction("q", q)
        self._check_filled()
        return self._norms.quantile(q)

    def clipped_fraction(self, bound: float | None = None) -> float:
        """The fraction of samples that `bound` would clip, by default each batch's own bound."""
        count = self._clipped
        if bound is not None:
            count = self._least_bounds.above(positive("bound", bound))
        self._check_filled()
        return count / self._norms.count

    def suggest_bound(self, clipped_fraction: float = 0.5) -> float:
        """The least `max_grad_norm` that clips no more than this fraction of the samples."""
        wanted, sketch = _fraction("clipped_fraction", clipped_fraction), self._least_bounds
        self._check_filled()
        if not sketch.greatest:
            raise FastDPError("Every gradient is zero, so no bound follows from them.")
        # A bound is positive, however many norms are zero.
        return max(sketch.quantile(1 - wanted), sketch.least)

    def layer_shares(self) -> dict[str, float]:
        """Each layer's mean share of a sample's squared norm, the largest first."""
        total = sum(self._shares.values()) or 1.0
        ordered = sorted(self._shares.items(), key=lambda item: -item[1])
        return {layer: share / total for layer, share in ordered}

    def to_dict(self, bins: int = 12) -> dict[str, Any]:
        """Plain data, fit for JSON. The histogram has at most `bins` bins, and no zeros."""
        if not isinstance(bins, int) or bins < 1:
            raise ValueError(f"bins must be a positive integer, not {bins!r}")
        filled, spread = self._norms.count > 0, self._norms.greatest > 0
        edges, counts = self._norms.histogram(bins) if spread else ([], [])
        kind = self._core.clip_function.kind
        return {
            "warning": NOT_PRIVATE,
            "batches": self._batches,
            "samples": self.samples,
            "non_finite": self._non_finite,
            "zeros": self._norms.zeros,
            "bound": self._bound if self._bound < math.inf else None,
            "per_layer": kind == PER_LAYER,
            "automatic": kind == AUTOMATIC,
            "clipped_fraction": self.clipped_fraction() if filled else None,
            "quantiles": {q: self.quantile(q) for q in _QUANTILES if filled},
            "histogram": {"edges": edges, "counts": counts},
            "layer_shares": self.layer_shares(),
            "suggested_bounds": {f: self.suggest_bound(f) for f in _SUGGESTED_FOR if spread},
        }

    def plot(self, path: str | os.PathLike[str] | None = None) -> Any:
        """A matplotlib figure of the norms, the bound and the layers, saved to `path` if given."""
        self._check_filled()
        figure = report_views.plot(self.to_dict(bins=48))
        if path is not None:
            figure.savefig(path)
        return figure

    def __repr__(self) -> str:
        return report_views.describe(self.to_dict())
