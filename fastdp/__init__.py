"""Fused per-sample gradient clipping for differentially private training.

docs/api.md lists the public names. The examples in their docstrings assume these imports:

    >>> import torch
    >>> from torch import nn
    >>> import fastdp
"""

from fastdp import losses, nn, ops
from fastdp.clipper import Clipper
from fastdp.diagnostics.norms.gradients import per_sample_gradients
from fastdp.diagnostics.norms.monitor import NormMonitor
from fastdp.diagnostics.norms.report import NormReport
from fastdp.diagnostics.norms.stats import gradient_stats, track_unclipped_norm
from fastdp.diagnostics.profiler.profiling import profile
from fastdp.diagnostics.verify.comparison import verify
from fastdp.errors import FastDPError
from fastdp.integrations.opacus import PrivacyEngine
from fastdp.nn.convert import convert
from fastdp.nn.validator import ModuleValidator
from fastdp.privacy.accountant import Accountant, BudgetExhausted
from fastdp.privacy.adaptive import AdaptiveBound
from fastdp.privacy.loader import PoissonLoader
from fastdp.privacy.optimizer import DPOptimizer
from fastdp.privacy.physical_batches import BatchMemoryManager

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
    "NormMonitor",
    "NormReport",
    "PoissonLoader",
    "PrivacyEngine",
    "convert",
    "gradient_stats",
    "losses",
    "nn",
    "ops",
    "per_sample_gradients",
    "profile",
    "track_unclipped_norm",
    "verify",
]
