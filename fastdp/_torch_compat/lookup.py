"""Looks up private names, so that a missing one is refused by name when it is needed."""

import functools
from collections.abc import Iterable
from typing import Any

import torch

from fastdp.errors import FastDPError

# The names that `private` did not find. `self_check` refuses them.
missing: list[str] = []


def refusal(name: str) -> FastDPError:
    """The error for a part of torch that is not as fastdp assumes."""
    return FastDPError(
        f"fastdp relies on {name}, which is missing or behaves differently in torch "
        f"{torch.__version__}, so its checks cannot be trusted. Install a version of torch that "
        "this fastdp supports, or upgrade fastdp."
    )


def private(path: str) -> Any:
    """Returns the object at a dotted `path` under `torch`, or a class that refuses to be called."""
    try:
        return functools.reduce(getattr, path.split(".")[1:], torch)
    except AttributeError:
        missing.append(path)

    class Missing:
        def __init__(self, *args: Any, **kwargs: Any) -> None:
            raise refusal(path)

    return Missing


def require(owner: object, names: Iterable[str]) -> None:
    """Refuses unless `owner` has each of these attributes."""
    for name in names:
        if not hasattr(owner, name):
            raise refusal(f"{getattr(owner, '__name__', type(owner).__name__)}.{name}")
