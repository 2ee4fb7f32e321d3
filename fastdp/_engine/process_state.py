"""The changes to torch's process-wide state that clippers need. They end with the last clipper."""

import contextlib
import threading
import weakref
from collections.abc import Callable

# Makes a change when entered, and undoes it when left.
Change = Callable[[], contextlib.AbstractContextManager[object]]

_required: dict[Change, None] = {}
_applied: dict[Change, contextlib.ExitStack] = {}
_holders: set[object] = set()
# Reentrant, since the garbage collector may release a holder at any point.
_lock = threading.RLock()


def require(change: Change) -> None:
    """From now on, `change` is in force whenever there is a holder."""
    with _lock:
        _required[change] = None
        if _holders:
            _apply()


def hold(owner: object) -> Callable[[], object]:
    """Keeps the changes in force until `owner` is collected, or the result is called."""
    with _lock:
        _holders.add(token := object())
        _apply()
    return weakref.finalize(owner, _release, token)


def _release(token: object) -> None:
    with _lock:
        _holders.discard(token)
        while _applied and not _holders:
            _applied.popitem()[1].close()


def _apply() -> None:
    for change in _required.keys() - _applied.keys():
        undo = contextlib.ExitStack()
        undo.enter_context(change())
        _applied[change] = undo
