"""What `verify` found."""

import dataclasses
from typing import NamedTuple

from fastdp._text import escaped, paragraph, table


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
        rows = [(escaped(p.name), p.route, f"{p.error:.1e}", p.status) for p in self.parameters]
        lines = [table([("parameter", "route", "error", ""), *rows], "<<><")] if rows else []
        paragraphs = [f"Note: {note}" for note in self.notes]
        paragraphs += [f"FAILED: {problem}" for problem in self.problems]
        if self:
            paragraphs.append(
                f"PASSED: equal to the loop within {self.tolerance:.0e}, and no coupling found."
            )
        lines += [paragraph(escaped(text), "  ") for text in paragraphs]
        return "\n".join(lines)
