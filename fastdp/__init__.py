"""Fused per-sample gradient clipping for differentially private training."""
