"""Memory for kernels: aligned, on huge pages where it is large, and shared by buffers that do not live together."""

import mmap
from collections.abc import Iterable
from contextlib import suppress
from typing import NamedTuple

import torch
from torch import Tensor

from bf16lab.kernels.code import CACHE_LINE

_HUGE_PAGE = 2 << 20
#: A pool maps this much at a time. Only the pages that are written take memory.
_CHUNK = 64 << 20


def _aligned(size: int, multiple: int = CACHE_LINE) -> int:
    return -(-size // multiple) * multiple


class Pool:
    """Hands out pieces of large mappings. A mapping is freed with the last tensor on it."""

    def __init__(self, chunk: int = _CHUNK) -> None:
        self._chunk = chunk
        self._mapping: mmap.mmap | None = None
        self._used = self._total = 0

    def allocate(self, size: int) -> Tensor:
        """`size` bytes, aligned to a cache line."""
        self._total += size
        if self._total < _HUGE_PAGE // 2 or not size:  # A small model does not pay for a huge page.
            with torch.inference_mode(False):
                return torch.empty(size, dtype=torch.uint8, device="cpu")
        if self._mapping is None or self._used + size > len(self._mapping):
            # The mapping is private, so that a forked child does not write to its parent's.
            length = _aligned(max(size, self._chunk), _HUGE_PAGE) + _HUGE_PAGE
            self._mapping = mmap.mmap(-1, length, flags=mmap.MAP_PRIVATE)
            with suppress(OSError):  # Linux may be built without huge pages.
                self._mapping.madvise(mmap.MADV_HUGEPAGE)
            self._used = -torch.frombuffer(self._mapping, dtype=torch.uint8).data_ptr() % _HUGE_PAGE
        with torch.inference_mode(False):
            piece = torch.frombuffer(self._mapping, dtype=torch.uint8, count=size, offset=self._used)
        self._used += _aligned(size)
        return piece


def allocate(size: int) -> Tensor:
    """`size` bytes that are freed by themselves."""
    return Pool(chunk=0).allocate(size)


class Lifetime(NamedTuple):
    """A buffer, with the numbers of the first and the last step that use it."""

    buffer: str
    size_in_bytes: int
    first: int
    last: int


def plan_arena(lifetimes: Iterable[Lifetime]) -> tuple[dict[str, int], int]:
    """Each buffer's offset in one arena, and the arena's size. A buffer takes the first gap that holds it."""
    offsets: dict[str, int] = {}
    live: list[tuple[int, int, int]] = []
    total = 0
    for buffer, size, first, last in sorted(lifetimes, key=lambda lifetime: lifetime.first):
        live = sorted(block for block in live if block[2] >= first)
        offset = 0
        for start, end, _ in live:
            if offset + size <= start:
                break
            offset = end
        offsets[buffer] = offset
        live.append((offset, offset + _aligned(size), last))
        total = max(total, offset + size)
    return offsets, total
