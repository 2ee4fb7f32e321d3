"""What a backend offers for one job."""

from collections.abc import Callable
from typing import Any, NamedTuple


def _anything(*args: Any) -> bool:
    return True


class Kernel(NamedTuple):
    """`run` has the signature of the reference function of the same name.

    `accepts` takes the same arguments and says, from shapes, strides and dtypes alone, whether
    `run` handles them.
    """

    run: Callable[..., Any]
    accepts: Callable[..., bool] = _anything
