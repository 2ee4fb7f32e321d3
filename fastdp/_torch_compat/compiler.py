"""Private names of torch's compiler. Importing this loads the compiler, which takes a second."""

import contextlib
import importlib
from collections.abc import Iterator
from typing import Any

from fastdp._torch_compat.lookup import refusal


def _imported(module: str, name: str) -> Any:
    try:
        return getattr(importlib.import_module(module), name)
    except (ImportError, AttributeError) as error:
        raise refusal(f"{module}.{name}") from error


# An op with this effect is neither dropped as dead code nor merged with an identical call.
ORDERED_EFFECT = _imported("torch._library.effects", "EffectType").ORDERED
_imported("torch._functorch.config", "donated_buffer")
_config: Any = importlib.import_module("torch._functorch.config")


def keep_saved_tensors() -> None:
    """Keeps a compiled backward from overwriting its saved tensors, so that it can run twice."""
    _config.donated_buffer = False


@contextlib.contextmanager
def keeping_saved_tensors() -> Iterator[None]:
    """`keep_saved_tensors` until the block ends."""
    earlier = _config.donated_buffer
    keep_saved_tensors()
    try:
        yield
    finally:
        _config.donated_buffer = earlier
