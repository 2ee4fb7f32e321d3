"""Opacus's optimizers. One class does the work of all."""

from fastdp.integrations.opacus.optimizers.optimizer import DPOptimizer
from fastdp.integrations.opacus.unsupported import USE_THE_ENGINE, unsupported

AdaClipDPOptimizer = unsupported("AdaClipDPOptimizer", USE_THE_ENGINE)
DistributedDPOptimizer = unsupported("DistributedDPOptimizer", USE_THE_ENGINE)
DPOptimizerFastGradientClipping = unsupported("DPOptimizerFastGradientClipping", USE_THE_ENGINE)
DPPerLayerOptimizer = unsupported("DPPerLayerOptimizer", USE_THE_ENGINE)
FSDPOptimizerFastGradientClipping = unsupported("FSDPOptimizerFastGradientClipping", USE_THE_ENGINE)

__all__ = [
    "AdaClipDPOptimizer",
    "DPOptimizer",
    "DPOptimizerFastGradientClipping",
    "DPPerLayerOptimizer",
    "DistributedDPOptimizer",
    "FSDPOptimizerFastGradientClipping",
]
