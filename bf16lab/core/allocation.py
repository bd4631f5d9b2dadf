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
    large = tensor.numel() * dtype.itemsize >= _HUGE_BYTES
    if not (large and tensor.is_cpu and _torch.is_plain(tensor)):
        return tensor.to(dtype, memory_format=layout)
    return on_huge_pages(torch.empty_like(tensor, dtype=dtype, memory_format=layout)).copy_(tensor)


def on_huge_pages(empty: Tensor) -> Tensor:
    """A CPU tensor that was just allocated, for which Linux has been asked for huge pages if it is large."""
    if empty.nbytes >= _HUGE_BYTES and hasattr(mmap, "MADV_HUGEPAGE"):
        before = empty.data_ptr() % mmap.PAGESIZE
        start, length = ctypes.c_void_p(empty.data_ptr() - before), ctypes.c_size_t(empty.nbytes + before)
        _libc().madvise(start, length, mmap.MADV_HUGEPAGE)
    return empty


@cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None)
