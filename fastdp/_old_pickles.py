"""Lets a pickle of release 0.1.0 open if its model held a `Clipper` as an attribute.

Such a pickle names that clipper's parts by modules that are gone. The parts are not needed, since
a loaded model has no clipper, so each resolves to a placeholder that is then dropped.
"""

import sys
from types import ModuleType
from typing import Any

_GONE = {
    "fastdp.clipping.bounds": ["ClipFunction"],
    "fastdp.clipping.phases": ["Phases"],
    "fastdp.clipping.probe": ["Prover"],
    "fastdp.clipping.schedules": ["one_pass", "two_pass"],
    "fastdp.clipping.slots": ["Member", "Slot", "Slots", "_Guard"],
    "fastdp.clipping.sums": ["GradientSums"],
    "fastdp.nn.interception": ["Interceptor"],
    "fastdp.nn.replicas": ["Replication"],
    "fastdp.nn.sites": ["Sites"],
}


class _Placeholder:
    def __init__(self, *args: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        pass


def register() -> None:
    """Puts the placeholders where `pickle` looks for those modules."""
    for path, names in _GONE.items():
        sys.modules[path] = module = ModuleType(path, __doc__)
        vars(module).update(dict.fromkeys(names, _Placeholder))
