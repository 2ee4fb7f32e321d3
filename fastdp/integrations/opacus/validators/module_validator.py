from fastdp.nn.validator import ModuleValidator

__all__ = ["ModuleValidator"]
