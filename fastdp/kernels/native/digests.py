"""Digests that tie a compiled extension to its sources. setup.py runs this file without torch."""

import hashlib
from collections.abc import Iterable
from pathlib import Path

_PACKAGE = Path(__file__).resolve().parent
_SOURCES = _PACKAGE.parents[2] / "csrc"


def _digest(files: Iterable[Path]) -> str:
    return hashlib.sha256(b"\0".join(file.read_bytes() for file in files)).hexdigest()[:16]


def interface_digest() -> str:
    return _digest([_PACKAGE / "_C.pyi"])


def source_digest() -> str | None:
    """Returns a digest of csrc/, or None in an installed package, which has no sources."""
    if not (_SOURCES / "ninja_build.py").exists():
        return None
    files = sorted(_SOURCES.rglob("*"))
    return _digest(file for file in files if file.suffix in (".h", ".cpp", ".cu", ".cuh"))
