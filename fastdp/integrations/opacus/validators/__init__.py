"""Opacus's validator, and the registries that extend it."""

from fastdp.integrations.opacus.validators.module_validator import ModuleValidator
from fastdp.integrations.opacus.validators.utils import (
    register_module_fixer,
    register_module_validator,
)

__all__ = ["ModuleValidator", "register_module_fixer", "register_module_validator"]
