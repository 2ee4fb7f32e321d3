from fastdp.privacy.loader import PoissonLoader as DPDataLoader

__all__ = ["DPDataLoader"]
