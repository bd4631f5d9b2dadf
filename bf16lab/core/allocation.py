"""Keep page faults out of a call. In a virtual machine, touching fresh memory can take longer than filling it."""

import ctypes
import mmap
from functools import cache

import torch
from torch import Tensor

from bf16lab.core import _torch

#: glibc maps a block of this size anew each time, however many were freed.
_MAPPED_BYTES = 32 << 20
_HUGE_BYTES = 4 << 20


@cache
def keep_freed_memory() -> None:
    """glibc maps each large tensor anew, page by page, until it has seen one of that size freed. Show it one."""
    torch.empty(_MAPPED_BYTES - (1 << 20), dtype=torch.uint8, device="cpu")


def converted(
    tensor: Tensor, dtype: torch.dtype, layout: torch.memory_format = torch.preserve_format
) -> Tensor:
    """A copy in another dtype. A large one asks Linux for huge pages, as NumPy's arrays do."""
    large = tensor.numel() * dtype.itemsize >= _HUGE_BYTES and hasattr(mmap, "MADV_HUGEPAGE")
    if not (large and tensor.is_cpu and _torch.is_plain(tensor)):
        return tensor.to(dtype, memory_format=layout)
    result = torch.empty_like(tensor, dtype=dtype, memory_format=layout)
    before = result.data_ptr() % mmap.PAGESIZE
    start, length = ctypes.c_void_p(result.data_ptr() - before), ctypes.c_size_t(result.nbytes + before)
    _libc().madvise(start, length, mmap.MADV_HUGEPAGE)
    return result.copy_(tensor)


@cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None)
