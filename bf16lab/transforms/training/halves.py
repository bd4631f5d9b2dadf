"""An FP32 tensor as a rounded BF16 tensor and 16 more bits, and back, without loss."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

#: Elements to work on at a time, so that the several passes over them stay in the CPU's cache.
_PIECE = 1 << 17


def join(rounded: Tensor, rest: Tensor | None, out: Tensor) -> Tensor:
    out.copy_(rounded)
    if rest is not None:
        out.view(torch.int32).add_(rest)
    return out


def split_(value: Tensor, rounded: Tensor, rest: Tensor | None) -> None:
    """Write `value` to its halves, and destroy it. With no `rest`, that part is lost.

    `rest` is signed, so that `rounded` is the nearest BF16. Cutting instead would shrink each weight by 0.3%.
    """
    if rest is not None:
        if not value.is_cpu:  # A GPU's NaN has all bits set, and would round to zero.
            value.nan_to_num_(math.nan, math.inf, -math.inf)
        bits = value.view(torch.int32)
        bits.sub_(rest.copy_(bits))
    rounded.copy_(value)


def pieces(*tensors: Tensor | None) -> Iterator[tuple[Tensor | None, ...]]:
    """The same few rows of each tensor, in turn."""
    first = tensors[0]
    assert first is not None
    if not first.is_cpu or first.numel() <= _PIECE:
        yield tensors
        return
    rows = max(1, _PIECE * len(first) // first.numel())
    for start in range(0, len(first), rows):
        yield tuple(None if tensor is None else tensor[start : start + rows] for tensor in tensors)
