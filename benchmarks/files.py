"""Writes a file so that a process which is killed leaves the old text or the new, never a part."""

import os
from pathlib import Path


def write_atomically(path: Path, text: str) -> None:
    if path.exists() and not path.is_file():
        path.write_text(text, encoding="utf-8")  # Such as /dev/stdout, which must not be replaced.
        return
    path = path.resolve()
    draft = path.with_name(f".{path.name}.draft")
    draft.write_text(text, encoding="utf-8")
    os.replace(draft, path)
