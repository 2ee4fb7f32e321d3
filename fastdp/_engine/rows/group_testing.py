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

from fastdp._engine.rows.layouts import Layout, Ragged, Regular, regular_layouts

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


class Answer(NamedTuple):
    """What the probe keeps of one site's gradient in one pass."""

    rows: list[Tensor]  # For each axis that may hold the samples, which indices have a gradient.
    excerpt: Tensor
    finite: bool

    @classmethod
    def of(cls, grads: Tensor, row_axes: int) -> "Answer":
        # A sample that holds NaN answers with NaN even when it is off, which shows nothing.
        grads = grads.abs() if grads.is_complex() else grads
        finite = grads.nan_to_num(0, 0, 0).contiguous()
        nonzero = finite.view(*grads.shape[:row_axes], -1).any(-1)
        rows = [nonzero.movedim(i, 0).reshape(grads.shape[i], -1).any(1) for i in range(row_axes)]
        excerpt = finite.view(-1)[:: _excerpt_step(grads.shape)]
        excerpt = excerpt.cpu().to(torch.float64, copy=True)  # Some devices have no float64.
        return cls([row.cpu() for row in rows], excerpt, bool(grads.sum().isfinite()))

    @property
    def is_silent(self) -> bool:
        return self.finite and not self.rows[0].any()


def _codes(answered: Tensor) -> Tensor:
    """Reads each column of a bool `[m, n]` as a number of m bits."""
    return (answered.long() << torch.arange(len(answered), device="cpu")[:, None]).sum(0)


class Reading(NamedTuple):
    """The layouts that agree with a site's answers."""

    regular: list[Regular]
    ragged: Ragged | None
    owners_seen: int
    finite: bool

    @classmethod
    def of(cls, answers: Sequence[Answer], masks: Tensor) -> "Reading":
        samples, own = masks.shape[1], _codes(masks)
        owner_of = torch.full((2 ** len(masks),), -2, device="cpu")
        owner_of[0], owner_of[own] = -1, torch.arange(samples, device="cpu")
        regular, ragged, owners_seen = [], None, 0
        for axis, rows in enumerate(zip(*(answer.rows for answer in answers), strict=True)):
            codes = _codes(torch.stack(rows))
            if (torch.stack(rows).sum(0) > len(masks) // 2).any():
                continue
            candidates = regular_layouts(axis, len(codes), samples)
            regular += [one for one in candidates if not (codes & ~own[one.owners()]).any()]
            owners = owner_of[codes]
            owners_seen = max(owners_seen, len(owners[owners >= 0].unique()))
            if ragged is None and (owners != -2).all():
                ragged = Ragged(axis, samples, owners)
        return cls(regular, ragged, owners_seen, all(answer.finite for answer in answers))

    @property
    def layout(self) -> Layout | None:
        """A layout that is right for this batch, or None if its samples share a row."""
        if len(self.regular) == 1 or self.ragged is None:
            return next(iter(self.regular), None)
        return self.ragged


def repeats(answers: Sequence[Answer], masks: Tensor, shape: Sequence[int], layout: Layout) -> bool:
    """Whether each sample had the same gradient in all of its passes."""
    positions = torch.arange(0, math.prod(shape), _excerpt_step(shape), device="cpu")
    rows = positions // math.prod(shape[layout.axis + 1 :]) % shape[layout.axis]
    on = masks[:, layout.owners()[rows]]
    excerpts = torch.stack([answer.excerpt for answer in answers])
    mean = excerpts.sum(0) / on.sum(0)
    return bool(((excerpts - mean) * on).norm() <= _REPEAT_TOLERANCE * excerpts.norm())
