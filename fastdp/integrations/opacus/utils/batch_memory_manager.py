from fastdp.privacy.physical import BatchMemoryManager, wrap_data_loader

__all__ = ["BatchMemoryManager", "wrap_data_loader"]
