"""Decorators that teach `ModuleValidator` about a class of modules."""

from collections.abc import Callable, Sequence
from typing import Any

from fastdp.nn.validator import ModuleValidator

Classes = type | Sequence[type]


def _registering(registry: dict[type, Any], classes: Classes) -> Callable[[Any], Any]:
    def register(function: Any) -> Any:
        registry.update(
            dict.fromkeys([classes] if isinstance(classes, type) else classes, function)
        )
        return function

    return register


def register_module_validator(
    target_class_or_classes: Classes, validator_class: Any = ModuleValidator
) -> Callable[[Any], Any]:
    """For a function from a module to a list of errors. They come on top of fastdp's own."""
    return _registering(validator_class.VALIDATORS, target_class_or_classes)


def register_module_fixer(
    target_class_or_classes: Classes, validator_class: Any = ModuleValidator
) -> Callable[[Any], Any]:
    """For a function from a module to its replacement, in place of fastdp's own repair."""
    return _registering(validator_class.FIXERS, target_class_or_classes)
