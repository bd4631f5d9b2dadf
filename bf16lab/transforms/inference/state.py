"""Keep 16-bit tensors out of the state that a model leaves behind, where the user and the original read it."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from bf16lab.core import _torch, trees
from bf16lab.transforms.modules.installing import own_attributes


def _state_tensors(holders: Sequence[Any]) -> list[Tensor]:
    found = []
    for holder in holders:
        if isinstance(holder, nn.Module):
            attributes = own_attributes(holder).items()
            own = [value for name, value in attributes if name not in _torch.MODULE_INTERNALS]
            found += trees.tensors_of([own, list(holder.buffers(recurse=False))])
        else:
            found += trees.tensors_of(holder)
    return found


@contextmanager
def stored_in_fp32(holders: Sequence[Any], low: torch.dtype) -> Iterator[None]:
    """Widen each tensor of dtype `low` that the block stores in these modules and containers."""
    before = {id(tensor): tensor for tensor in _state_tensors(holders)}
    try:
        yield
    finally:
        with _torch.plain_functions():
            for tensor in _state_tensors(holders):
                if id(tensor) not in before and tensor.dtype == low and not tensor.requires_grad:
                    tensor.data = tensor.float()
