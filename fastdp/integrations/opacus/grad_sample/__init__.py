"""Opacus's wrappers of a model."""

from fastdp.integrations.opacus.grad_sample.grad_sample_module import (
    GradSampleHooks,
    GradSampleModule,
)
from fastdp.integrations.opacus.grad_sample.utils import (
    register_grad_sampler,
    register_norm_sampler,
)

GradSampleModuleFastGradientClipping = GradSampleModule

__all__ = [
    "GradSampleHooks",
    "GradSampleModule",
    "GradSampleModuleFastGradientClipping",
    "register_grad_sampler",
    "register_norm_sampler",
]
