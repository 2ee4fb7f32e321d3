"""Tables for an 80-column terminal, whatever names they hold."""

import textwrap
import unicodedata
from collections.abc import Sequence

WIDTH = 80
_GAP, _CUT = "  ", "..."


def shown(name: str) -> str:
    """A layer's name with its control characters escaped. The model itself has an empty one."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in name) or "(model)"


def width(text: str) -> int:
    return sum(
        0 if unicodedata.combining(c) else 1 + (unicodedata.east_asian_width(c) in "WF")
        for c in text
    )


def _start(text: str, room: int) -> str:
    text = text[:room]
    while width(text) > room:
        text = text[:-1]
    return text


def shortened(text: str, room: int) -> str:
    """Most of the room goes to the end, where the names of one model differ."""
    if width(text) <= room:
        return text
    head = _start(text, (room - len(_CUT)) // 4) + _CUT
    return head + _start(text[::-1], room - width(head))[::-1]


def table(rows: Sequence[Sequence[str]], text_columns: int = 1) -> str:
    """The first column gives way to the others. Columns after `text_columns` align right."""
    widths = [max(map(width, column)) for column in zip(*rows, strict=True)]
    widths[0] = min(widths[0], WIDTH - sum(widths[1:]) - len(_GAP) * len(widths[1:]))
    lines = []
    for first, *others in rows:
        cells = []
        for index, cell in enumerate([shortened(first, widths[0]), *others]):
            padding = " " * (widths[index] - width(cell))
            cells.append(cell + padding if index < text_columns else padding + cell)
        lines.append(_GAP.join(cells).rstrip())
    return "\n".join(lines)


def paragraph(text: str) -> str:
    return textwrap.fill(text, WIDTH)


def counted(count: int, one: str, many: str = "") -> str:
    return f"{count:,} {one if count == 1 else many or one + 's'}"


def size(count: float) -> str:
    for unit in ("B", "KiB", "MiB"):
        if count < 1024:
            return f"{count:.{0 if unit == 'B' else 1}f} {unit}"
        count /= 1024
    return f"{count:.1f} GiB"
