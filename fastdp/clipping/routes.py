"""Chooses how a weight's per-sample norms are taken, and reports the choices."""

from collections.abc import Iterable
from typing import NamedTuple

GHOST, KEEP, STREAM = ROUTES = ("ghost", "keep", "stream")
# Per-sample gradients in full, from a rule that works for any function. It cannot be asked for.
SLOW = "slow"


class Costs(NamedTuple):
    """What one sample costs at one site."""

    gram_work: int  # Multiply-adds for both full Grams.
    gradient_work: int  # Multiply-adds for gᵢ.
    factored_bytes: int  # Activations and output gradients.
    kept_bytes: int  # gᵢ.


def choose_route(costs: Costs, *, can_stream: bool, can_keep: bool = True) -> str:
    """Keep adds no arithmetic, so it is taken when it holds no more than A and G would.

    Otherwise ghost, while its Grams cost less than gᵢ does: for a linear layer, T(d+p) < dp. In
    what is left, keep would hold more and ghost compute more; up to twice the bytes is accepted.
    """
    if can_keep and costs.kept_bytes <= costs.factored_bytes:
        return KEEP
    if costs.gram_work < costs.gradient_work:
        return GHOST
    if can_keep and (costs.kept_bytes <= 2 * costs.factored_bytes or not can_stream):
        return KEEP
    return STREAM


class PlanEntry(NamedTuple):
    parameter: str
    route: str
    bytes_per_sample: int


class Plan(tuple[PlanEntry, ...]):
    """The route of each parameter in the last backward pass. It prints as a table."""

    def __new__(cls, entries: Iterable[PlanEntry]) -> "Plan":
        return super().__new__(cls, entries)

    def __str__(self) -> str:
        if not self:
            return "No plan yet: routes follow the shapes, which the first backward pass shows."
        rows = [("parameter", "route", "bytes per sample")]
        for name, route, held in self:
            rows.append((name if name.isprintable() else repr(name), route, f"{held:,}"))
        width = max(len(row[0]) for row in rows)
        return "\n".join(f"{name:<{width}}  {route:<6}  {held:>16}" for name, route, held in rows)
