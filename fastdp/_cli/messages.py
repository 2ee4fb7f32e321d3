"""Fits messages to a terminal."""

import textwrap

WIDTH = 100
_LONGEST_MESSAGE = 12


def wrapped(message: str, indent: str = "  ") -> str:
    """Wraps a message to `WIDTH` columns, and cuts it short: a compiler's can run to pages."""
    return textwrap.fill(message, WIDTH, subsequent_indent=indent, max_lines=_LONGEST_MESSAGE)
