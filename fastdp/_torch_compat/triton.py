"""The one private name of Triton, which comes with torch. Only the compile check needs it."""

from typing import Any

from fastdp._torch_compat.lookup import require


def pack_arguments(function: Any, backend: Any, *bound: Any) -> tuple[Any, ...]:
    """A launch's compiler options, then its signature, constants and attributes."""
    require(function, ["_pack_args"])
    return function._pack_args(backend, *bound)
