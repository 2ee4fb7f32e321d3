"""Reads a site's layout from its answers to the probe.

The gradient of a row is exactly zero unless a loss that depends on it is switched on. Each sample
is switched on in its own half of m passes. No such half contains another, so the passes in which a
row answers name its owner, and a row of two samples answers in too many. About log₂B + 3 passes
decide all pairs.
"""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fastdp._engine.rows.layouts import SILENT, Layout, Ragged, Regular, Segments, regular_layouts
from fastdp._engine.rows.ownership import NOBODY, SHARED

# About this many entries of each site's gradient are compared between passes.
_EXCERPT = 256
# Far above the rounding of kernels that are not deterministic, far below a new dropout mask.
_REPEAT_TOLERANCE = 0.1


def halves(samples: int) -> Tensor:
    """Returns bool `[m, B]`: which samples are switched on in each of the m passes."""
    passes = next(m for m in itertools.count(2) if math.comb(m, m // 2) >= samples)
    choices = itertools.islice(itertools.combinations(range(passes), passes // 2), samples)
    switched_on = torch.tensor(list(choices), device="cpu")
    masks = torch.zeros(samples, passes, dtype=torch.bool, device="cpu")
    return masks.scatter_(1, switched_on, True).T


def _excerpt_step(shape: Sequence[int]) -> int:
    return math.prod(shape) // _EXCERPT | 1


def _rows_with(flags: Tensor, spans: Sequence[range]) -> dict[range, Tensor]:
    """For each span of the leading axes, which of its rows have any flag."""
    stop = max((span.stop for span in spans), default=0)
    flags, found = flags.reshape(*flags.shape[:stop], -1).any(-1), {}
    for span in spans:
        rows = flags.flatten(span[0], span[-1]).movedim(span[0], 0)
        found[span] = rows.reshape(len(rows), -1).any(1).cpu()
    return found


class Answer(NamedTuple):
    """What the probe keeps of one site's gradient in one pass."""

    rows: dict[range, Tensor]  # For the axes that may hold the samples, which rows have a gradient.
    excerpt: Tensor
    # The same for what is not finite, if anything. Such a row answers alike in every pass.
    broken: dict[range, Tensor] | None

    @classmethod
    def of(cls, grads: Tensor, row_axes: int) -> "Answer":
        # Each axis alone, and then all that cannot be features, as packed sequences take.
        spans = [range(axis, axis + 1) for axis in range(row_axes)]
        spans += [range(min(row_axes, max(grads.dim() - 1, 2)))] * (row_axes > 1)
        grads = grads.abs() if grads.is_complex() else grads
        finite = grads.nan_to_num(0, 0, 0).contiguous()
        excerpt = finite.view(-1)[:: _excerpt_step(grads.shape)]
        excerpt = excerpt.cpu().to(torch.float64, copy=True)  # Some devices have no float64.
        broken = None if grads.sum().isfinite() else _rows_with(~grads.isfinite(), spans)
        return cls(_rows_with(finite, spans), excerpt, broken)

    def blank(self) -> "Answer":
        """The answer of the same site in a pass that did not reach it."""
        rows = {span: rows & False for span, rows in self.rows.items()}
        return Answer(rows, self.excerpt * 0, None)


def _codes(answered: Tensor) -> Tensor:
    """Reads bools `[m, ...]` as numbers of m bits."""
    return sum((one.long() << bit for bit, one in enumerate(answered)), answered[0].long() * 0)


def owners_of(answered: Tensor, masks: Tensor) -> Tensor:
    """The owner of each element of bools `[m, ...]` that say in which passes it had a gradient."""
    owner_of = torch.full((2 ** len(masks),), SHARED, device="cpu")
    owner_of[0], owner_of[_codes(masks)] = NOBODY, torch.arange(masks.shape[1], device="cpu")
    return owner_of[_codes(answered)]


class Reading(NamedTuple):
    """The layouts that agree with a site's answers."""

    regular: list[Regular]
    ragged: Ragged | None

    @classmethod
    def of(cls, answers: Sequence[Answer], masks: Tensor, suspects: Tensor | None) -> "Reading":
        """`suspects` marks the samples whose loss is not finite, if there are any."""
        samples, own = masks.shape[1], _codes(masks)
        broken = next((answer.broken for answer in answers if answer.broken), None)
        regular, ragged = [], []
        for span in answers[0].rows:
            rows = torch.stack([answer.rows[span] for answer in answers])
            codes, owners = _codes(rows), owners_of(rows, masks)
            candidates = regular_layouts(span[0], len(codes), samples) if len(span) == 1 else []
            candidates = [one for one in candidates if not (codes & ~own[one.owners()]).any()]
            # A row of NaN names no owner, and must not spoil a sample that is sound.
            spoilt = owners[broken[span] & (owners != NOBODY)] if broken else owners[:0]
            if broken and suspects is not None:
                candidates = [c for c in candidates if suspects[c.owners()[broken[span]]].all()]
                unplaced, numbers = broken[span] & (owners == NOBODY), suspects.nonzero()[:, 0]
                owners[unplaced] = numbers[(unplaced.cumsum(0)[unplaced] - 1) % len(numbers)]
                spoilt = spoilt[~torch.isin(spoilt, numbers)]
            if broken or codes.any():
                regular += candidates
            if (owners != SHARED).all():
                layout = Ragged(span[0], Segments.counted(owners, samples), len(span))
                ragged.append((len(spoilt) > 0, layout))
        return cls(regular, min(ragged, key=lambda pair: pair[0])[1] if ragged else None)

    @property
    def layout(self) -> Layout | None:
        """A layout that is right for this batch, or None if its samples share a row."""
        if len(self.regular) == 1 or self.ragged is None:
            return next(iter(self.regular), None)
        return self.ragged if any(self.ragged.rows.counts) else SILENT


def repeats(answers: Sequence[Answer], masks: Tensor, shape: Sequence[int], layout: Layout) -> bool:
    """Whether each sample had the same gradient in all of its passes."""
    positions = torch.arange(0, math.prod(shape), _excerpt_step(shape), device="cpu")
    owners = layout.owners().cpu()
    on = masks[:, owners[positions // math.prod(shape[layout.axis + layout.axes :]) % len(owners)]]
    excerpts = torch.stack([answer.excerpt for answer in answers])
    mean = excerpts.sum(0) / on.sum(0)
    return bool(((excerpts - mean) * on).norm() <= _REPEAT_TOLERANCE * excerpts.norm())
