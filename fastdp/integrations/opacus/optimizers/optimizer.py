from fastdp.privacy.optimizer import DPOptimizer

__all__ = ["DPOptimizer"]
