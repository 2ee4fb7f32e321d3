"""Opacus 1.6's names at Opacus's paths: replace `opacus` by `fastdp.integrations.opacus`."""

from fastdp.integrations.opacus.grad_sample import (
    GradSampleModule,
    GradSampleModuleFastGradientClipping,
)
from fastdp.integrations.opacus.privacy_engine import PrivacyEngine

__all__ = ["GradSampleModule", "GradSampleModuleFastGradientClipping", "PrivacyEngine"]
