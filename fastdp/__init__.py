"""Fused per-sample gradient clipping for differentially private training."""

from fastdp import losses, nn, ops
from fastdp.clipper import Clipper
from fastdp.diagnostics.verify import verify
from fastdp.errors import FastDPError
from fastdp.integrations.opacus import PrivacyEngine
from fastdp.nn.convert import convert
from fastdp.nn.validator import ModuleValidator
from fastdp.privacy.accountant import Accountant, BudgetExhausted
from fastdp.privacy.adaptive import AdaptiveBound
from fastdp.privacy.loader import PoissonLoader
from fastdp.privacy.optimizer import DPOptimizer
from fastdp.privacy.physical import BatchMemoryManager

__version__ = "0.1.0"
__all__ = [
    "Accountant",
    "AdaptiveBound",
    "BatchMemoryManager",
    "BudgetExhausted",
    "Clipper",
    "DPOptimizer",
    "FastDPError",
    "ModuleValidator",
    "PoissonLoader",
    "PrivacyEngine",
    "convert",
    "losses",
    "nn",
    "ops",
    "verify",
]
