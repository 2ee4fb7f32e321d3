"""Tables and paragraphs for a terminal, whatever names they hold."""

import textwrap
import unicodedata
from collections.abc import Sequence

WIDTH = 80
_GAP, _CUT = "  ", "..."


def escaped(text: str) -> str:
    """`text` with its control characters written as escapes."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def shown(name: str) -> str:
    """A layer's name for display. The model itself has an empty one."""
    return escaped(name) or "(model)"


def width(text: str) -> int:
    """The number of columns that a terminal gives to `text`."""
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
    """Cuts `text` to `room` columns. It keeps more of the end, where a model's names differ."""
    if width(text) <= room:
        return text
    head = _start(text, (room - len(_CUT)) // 4) + _CUT
    return head + _start(text[::-1], room - width(head))[::-1]


def row(cells: Sequence[object], widths: Sequence[int], align: str) -> str:
    """One line of a table. `align` has "<" or ">" for each column; the last repeats."""
    padded = []
    for index, (text, room) in enumerate(zip(map(str, cells), widths, strict=True)):
        padding = " " * (room - width(text))
        padded.append(
            text + padding if align[min(index, len(align) - 1)] == "<" else padding + text
        )
    return _GAP.join(padded).rstrip()


def table(rows: Sequence[Sequence[str]], align: str = "<>", limit: int | None = WIDTH) -> str:
    """Aligns `rows` as `row` does. The first column is shortened to stay within `limit`."""
    widths = [max(map(width, column)) for column in zip(*rows, strict=True)]
    if limit is not None:
        widths[0] = min(widths[0], limit - sum(widths[1:]) - len(_GAP) * len(widths[1:]))
    return "\n".join(
        row([shortened(first, widths[0]), *rest], widths, align) for first, *rest in rows
    )


def paragraph(text: str, indent: str = "") -> str:
    """Breaks `text` into lines, of which all but the first start with `indent`."""
    return textwrap.fill(text, WIDTH, subsequent_indent=indent)


def counted(count: int, one: str, many: str = "") -> str:
    """Such as "1 step" or "1,200 steps"."""
    return f"{count:,} {one if count == 1 else many or one + 's'}"


def size(count: float) -> str:
    """A number of bytes, such as "1.5 MiB"."""
    for unit in ("B", "KiB", "MiB"):
        if count < 1024:
            return f"{count:.{0 if unit == 'B' else 1}f} {unit}"
        count /= 1024
    return f"{count:.1f} GiB"
