"""Tensors that lie against a page which cannot be touched, so that a stray access ends the process."""

import ctypes
import mmap

import pytest
import torch

from bf16lab.kernels import memory
from bf16lab.kernels.isa import supported
from bf16lab.kernels.team import openmp

needs_kernels = pytest.mark.skipif(not (supported() and openmp()), reason="needs x86 with AVX2, and OpenMP")
every_isa = pytest.mark.parametrize("isa", supported(), ids=lambda isa: isa.name)


def guarded_bytes(size, at_end=True):
    """Bytes that read as NaN, which end at a forbidden page, or start at one."""
    inner = -(-max(size, 1) // mmap.PAGESIZE) * mmap.PAGESIZE
    mapping = mmap.mmap(-1, inner + 2 * mmap.PAGESIZE, flags=mmap.MAP_PRIVATE)
    whole = torch.frombuffer(mapping, dtype=torch.uint8).fill_(0xFF)
    for page in (0, mmap.PAGESIZE + inner):
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(whole.data_ptr() + page), mmap.PAGESIZE, 0) == 0
    offset = mmap.PAGESIZE + (inner - size if at_end and size else 0)
    return torch.frombuffer(mapping, dtype=torch.uint8, count=max(size, 1), offset=offset)[:size]


def guarded_empty(shape, strides, dtype, at_end=True):
    span = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    return guarded_bytes(span * dtype.itemsize, at_end).view(dtype).as_strided(shape, strides)


def guarded(tensor, at_end=True):
    return guarded_empty(tensor.shape, tensor.stride(), tensor.dtype, at_end).copy_(tensor)


def guard_allocations(monkeypatch, at_end=True):
    """Packed weights, the arena and scratch memory."""
    monkeypatch.setattr(memory.Pool, "allocate", lambda _, size: guarded_bytes(size, at_end))
