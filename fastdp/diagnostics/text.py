"""Fits messages to a terminal."""

import textwrap

WIDTH = 100
_LONGEST_MESSAGE = 12


def wrapped(message: str, indent: str = "  ") -> str:
    """A compiler's error can run to pages, so it is cut short."""
    return textwrap.fill(message, WIDTH, subsequent_indent=indent, max_lines=_LONGEST_MESSAGE)
