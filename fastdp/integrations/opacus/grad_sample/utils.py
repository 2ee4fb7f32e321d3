"""Opacus's registries of per-sample rules. fastdp derives each from the layer's `forward`."""

from collections.abc import Callable
from typing import Any


def register_grad_sampler(target_class_or_classes: Any) -> Callable[[Any], Any]:
    """A decorator that does nothing: the function is not needed, and is never called."""
    return lambda function: function


register_norm_sampler = register_grad_sampler
