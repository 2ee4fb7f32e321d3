"""The interface through which a backend offers a kernel."""

from collections.abc import Callable
from typing import Any, NamedTuple

# Up to this many multiply-adds, a call costs more than its arithmetic.
SMALL_WORK = 1 << 22


def _anything(*args: Any) -> bool:
    return True


class Kernel(NamedTuple):
    """One backend's implementation of one kernel.

    `run` has the signature of the reference function of the same name. `accepts` takes the same
    arguments and says, from shapes, strides and dtypes alone, whether `run` handles them.
    `variants` are labelled alternatives with the same result, such as other tile sizes. Only the
    tuner chooses a variant.
    """

    run: Callable[..., Any]
    accepts: Callable[..., bool] = _anything
    variants: tuple[tuple[str, Any], ...] = ()

    def accepting(self, name: str, *args: Any) -> dict[str, "Kernel"]:
        """Returns this kernel and its variants by name, leaving out those that reject `args`."""
        if not self.accepts(*args):
            return {}
        others = {f"{name} {label}": one for label, one in self.variants if one.accepts(*args)}
        return {name: self, **others}
