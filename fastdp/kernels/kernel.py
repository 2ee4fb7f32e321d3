"""What a backend offers for one job."""

from collections.abc import Callable
from typing import Any, NamedTuple


def _anything(*args: Any) -> bool:
    return True


class Kernel(NamedTuple):
    """`run` has the signature of the reference function of the same name.

    `accepts` takes the same arguments and says, from shapes, strides and dtypes alone, whether
    `run` handles them. `variants` are other ways to the same result, such as other tile sizes, each
    with a label. Only the tuner chooses one.
    """

    run: Callable[..., Any]
    accepts: Callable[..., bool] = _anything
    variants: tuple[tuple[str, Any], ...] = ()

    def accepting(self, name: str, *args: Any) -> dict[str, "Kernel"]:
        """This kernel as `name` if it accepts `args`, and each variant that does too."""
        if not self.accepts(*args):
            return {}
        others = {f"{name} {label}": one for label, one in self.variants if one.accepts(*args)}
        return {name: self, **others}
