"""Keep page faults out of a call. In a virtual machine, touching fresh memory can take longer than filling it."""

import ctypes
import mmap
from functools import cache

import torch
from torch import Tensor

#: glibc maps a block of this size anew each time, however many were freed.
_MAPPED_BYTES = 32 << 20
_HUGE_PAGE = 2 << 20


@cache
def keep_freed_memory() -> None:
    """glibc maps each large tensor anew, page by page, until it has seen one of that size freed. Show it one."""
    torch.empty(_MAPPED_BYTES - (1 << 20), dtype=torch.uint8, device="cpu")


def converted(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """`tensor.to(dtype)`. A large result, such as logits, asks Linux for huge pages, as NumPy's arrays do."""
    large = tensor.numel() * dtype.itemsize >= 4 * _HUGE_PAGE
    if not (large and tensor.is_cpu and tensor.layout == torch.strided and hasattr(mmap, "MADV_HUGEPAGE")):
        return tensor.to(dtype)
    result = torch.empty_like(tensor, dtype=dtype)
    skipped = -result.data_ptr() % _HUGE_PAGE
    start, length = ctypes.c_void_p(result.data_ptr() + skipped), ctypes.c_size_t(result.nbytes - skipped)
    _libc().madvise(start, length, mmap.MADV_HUGEPAGE)
    return result.copy_(tensor)


@cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None)
