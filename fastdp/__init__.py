"""Fused per-sample gradient clipping for differentially private training."""

from fastdp import losses, nn, ops
from fastdp.clipper import Clipper
from fastdp.diagnostics.verify import verify
from fastdp.errors import FastDPError
from fastdp.nn.convert import convert
from fastdp.nn.validator import ModuleValidator
from fastdp.privacy.optimizer import DPOptimizer

__version__ = "0.1.0"
__all__ = [
    "Clipper",
    "DPOptimizer",
    "FastDPError",
    "ModuleValidator",
    "convert",
    "losses",
    "nn",
    "ops",
    "verify",
]
