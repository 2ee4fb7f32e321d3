"""Chooses how a weight's per-sample norms are taken, and reports the choices."""

import functools
from collections.abc import Iterable
from typing import NamedTuple

from fastdp._text import table

GHOST, KEEP, STREAM = ROUTES = ("ghost", "keep", "stream")
# Per-sample gradients in full, from a rule that works for any function. It cannot be asked for.
SLOW = "slow"
# How much of T²(d+p) tensor cores do while memory moves one 16-bit value. It is an estimate for an
# H100: Grams at 300 TFLOP/s, and 3 TB/s.
_GRAM_WORK_PER_VALUE = 200
_REMEMBERED = 1024


class Costs(NamedTuple):
    """What one sample costs at one site."""

    gram_work: int  # Multiply-adds for both full Grams.
    gradient_work: int  # Multiply-adds for gᵢ.
    factored_bytes: int  # Activations and output gradients.
    kept_bytes: int  # gᵢ.


def choose_route(costs: Costs, *, can_stream: bool, can_keep: bool = True) -> str:
    """Picks the route of a layer that does not run on tensor cores.

    Keep adds no arithmetic, so it is taken when it holds no more than A and G would. Otherwise it
    is ghost, while the Grams cost less than gᵢ does: for a linear layer, T(d+p) < dp. In what is
    left, keep would hold more and ghost compute more; up to twice the bytes is accepted.
    """
    if can_keep and costs.kept_bytes <= costs.factored_bytes:
        return KEEP
    if costs.gram_work < costs.gradient_work:
        return GHOST
    if can_keep and (costs.kept_bytes <= 2 * costs.factored_bytes or not can_stream):
        return KEEP
    return STREAM


@functools.lru_cache(_REMEMBERED)
def choose_for_linear(rows: int, d: int, p: int, itemsize: int, can_keep: bool) -> str:
    """`choose_route` for a linear layer, whose gᵢ is kept in at least fp32."""
    factored = rows * (d + p)
    costs = Costs(rows * factored, rows * d * p, factored * itemsize, d * p * max(itemsize, 4))
    return choose_route(costs, can_stream=True, can_keep=can_keep)


def most_ghost_rows(d: int, p: int) -> int:
    """Up to how many rows one triangle of each Gram costs less than the gradient itself."""
    return 2 * d * p // max(d + p, 1)


@functools.lru_cache(_REMEMBERED)
def choose_on_tensor_cores(
    rows: int, d: int, p: int, *, can_keep: bool = True, unfolded: bool = False
) -> str:
    """The route of a 16-bit layer on a GPU. Its costs are in values moved through memory.

    Keep moves gᵢ three times: it is written, and read for its norm and for the sum. Ghost takes as
    long as the slower of its Grams and of reading A and G. So long sequences keep from
    T² > 600·dp/(d+p) on, once gᵢ is smaller than the A and G that ghost would hold. Patches that
    are `unfolded` are copied from the image, held, and read twice.
    """
    factored, kept = rows * (d + p), d * p
    ghost = max(rows * factored / _GRAM_WORK_PER_VALUE, factored) + 3 * rows * d * unfolded
    if can_keep and 3 * kept < ghost and (unfolded or kept < factored):
        return KEEP
    # Only one triangle of each Gram is computed.
    return GHOST if can_keep or factored / 2 < kept else STREAM


class _Fields(NamedTuple):
    parameter: str
    route: str
    bytes_per_sample: int


class PlanEntry(_Fields):
    """One parameter's line of a plan. It unpacks as its first three fields.

    Attributes:
        layout: How it is known whose each row is: "proved", "probed", "assumed" or "declared".
    """

    layout = "proved"

    @classmethod
    def of(cls, parameter: str, route: str, bytes_per_sample: int, layout: str) -> "PlanEntry":
        entry = cls(parameter, route, bytes_per_sample)
        entry.layout = layout
        return entry


class Plan(tuple[PlanEntry, ...]):
    """The route of each parameter in the last backward pass. It prints as a table."""

    def __new__(cls, entries: Iterable[PlanEntry]) -> "Plan":
        return super().__new__(cls, entries)

    def __str__(self) -> str:
        if not self:
            return "No plan yet: routes follow the shapes, which the first backward pass shows."
        rows = [
            (name if name.isprintable() else repr(name), route, f"{held:,}", entry.layout)
            for entry in self
            for name, route, held in [entry]
        ]
        header = ("parameter", "route", "bytes per sample", "layout")
        return table([header, *rows], "<<><", limit=None)
