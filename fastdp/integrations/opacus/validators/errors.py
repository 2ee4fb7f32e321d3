"""Opacus's classes of errors. `ModuleValidator` raises or returns the first three."""

from fastdp.nn.validator import (
    IllegalModuleConfigurationError,
    ShouldReplaceModuleError,
    UnsupportedModuleError,
)

UnsupportedError = UnsupportedModuleError


class UnsupportableModuleError(UnsupportedModuleError):
    """For a registered validator, of a module that cannot be private."""


class NotYetSupportedModuleError(UnsupportedModuleError):
    """For a registered validator, of a module that lacks support."""


__all__ = [
    "IllegalModuleConfigurationError",
    "NotYetSupportedModuleError",
    "ShouldReplaceModuleError",
    "UnsupportableModuleError",
    "UnsupportedError",
    "UnsupportedModuleError",
]
