"""What `verify` found."""

import dataclasses
import textwrap
from typing import NamedTuple

_WIDTH = 80
_NAME_WIDTH = 52


class ParameterResult(NamedTuple):
    name: str
    route: str
    error: float  # Relative to the summed norms of the samples' clipped gradients.
    status: str  # "ok", "WRONG", or "no grad" where this batch had nothing to compare.


@dataclasses.dataclass(frozen=True, repr=False)
class Verdict:
    """True when no problem was found. It prints as a table."""

    parameters: tuple[ParameterResult, ...]
    problems: tuple[str, ...]
    notes: tuple[str, ...]
    tolerance: float

    def __bool__(self) -> bool:
        return not self.problems

    def __repr__(self) -> str:
        rows = [("parameter", "route", "error", "")] if self.parameters else []
        rows += [(_fitted(p.name), p.route, f"{p.error:.1e}", p.status) for p in self.parameters]
        width = max((len(row[0]) for row in rows), default=0)
        lines = [f"{a:<{width}}  {b:<6}  {c:>8}  {d}".rstrip() for a, b, c, d in rows]
        paragraphs = [f"Note: {note}" for note in self.notes]
        paragraphs += [f"FAILED: {problem}" for problem in self.problems]
        if self:
            paragraphs.append(
                f"PASSED: equal to the loop within {self.tolerance:.0e}, and no coupling found."
            )
        lines += [textwrap.fill(_plain(p), _WIDTH, subsequent_indent="  ") for p in paragraphs]
        return "\n".join(lines)


def _plain(text: str) -> str:
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def _fitted(name: str) -> str:
    """Long names share their start, so that is what goes."""
    name = _plain(name)
    return name if len(name) <= _NAME_WIDTH else "..." + name[3 - _NAME_WIDTH :]
