"""Huge pages for large CPU buffers, whose page faults can take longer than filling them."""

import ctypes
import mmap

from torch import Tensor

# From this size on, glibc maps each allocation afresh.
_FRESH_BYTES = 1 << 25


def with_huge_pages(tensor: Tensor) -> Tensor:
    """Asks Linux for huge pages behind a contiguous tensor that has not been written yet."""
    large = type(tensor) is Tensor and tensor.is_cpu and tensor.nbytes >= _FRESH_BYTES
    if large and hasattr(mmap, "MADV_HUGEPAGE"):
        start = tensor.data_ptr() + -tensor.data_ptr() % mmap.PAGESIZE
        length = (tensor.data_ptr() + tensor.nbytes - start) // mmap.PAGESIZE * mmap.PAGESIZE
        ctypes.CDLL(None).madvise(
            ctypes.c_void_p(start), ctypes.c_size_t(length), mmap.MADV_HUGEPAGE
        )
    return tensor
