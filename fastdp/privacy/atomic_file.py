"""Replaces a file whole or not at all, and clears away what a killed process left of its own."""

import contextlib
import os
import sys
import time
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import IO

_PARTIAL = ".{}.partial"


def _lock(file: IO[bytes]) -> None:
    """Raises `OSError` if another writer holds the file. Windows cannot delete an open one."""
    if sys.platform != "win32":
        import fcntl

        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)


def _remove_abandoned(folder: Path) -> None:
    for partial in folder.glob(_PARTIAL.format("[0-9a-f]" * 32)):
        with contextlib.suppress(OSError):
            with partial.open("r+b") as file:
                # The writer of a new, empty one may have yet to lock it.
                if not file.read(1) and time.time() - partial.stat().st_mtime < 60:
                    continue
                _lock(file)
            partial.unlink()


@contextlib.contextmanager
def replacing(target: Path) -> Iterator[IO[bytes]]:
    """Gives a new file, which takes the place and the permissions of `target` once complete."""
    _remove_abandoned(target.parent)
    partial = target.with_name(_PARTIAL.format(uuid.uuid4().hex))
    try:
        with partial.open("x+b") as file:
            # Some network file systems have no locks. Nothing is removed from those.
            with contextlib.suppress(OSError):
                _lock(file)
            with contextlib.suppress(FileNotFoundError):
                partial.chmod(target.stat().st_mode)
            yield file
            file.flush()
            os.fsync(file.fileno())
            if sys.platform != "win32":
                # While it is still locked.
                partial.replace(target)
                return
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)
