"""The channels-last layout, for code that was not written for it."""

import torch
from torch import Tensor

_FEW_PIXELS = 4096


def channels_last_format(tensor: Tensor) -> torch.memory_format:
    """The channels-last format for a tensor's rank, where there is one."""
    return {4: torch.channels_last, 5: torch.channels_last_3d}.get(tensor.ndim, torch.preserve_format)


def is_channels_last(tensor: Tensor) -> bool:
    """Also true of a slice or flattened view of such a tensor: its second dimension is the innermost."""
    plain = tensor.layout == torch.strided and not tensor.is_nested
    return plain and tensor.ndim > 2 and tensor.stride(1) == 1 and not tensor.is_contiguous()


def suggests_channels_last(tensor: Tensor) -> bool:
    """Whether a conv that reads this tensor gives a channels-last result. This is PyTorch's own rule."""
    strides, sizes = tensor.stride(), tensor.shape
    if len(sizes) not in (4, 5) or strides[1] == 0:
        return False
    least = strides[1]
    for dim in range(len(sizes) - 1, 1, -1):
        if strides[dim] < least:
            return False
        least = strides[dim] * sizes[dim]
    return strides[0] >= least and least != strides[1]


def suits_group_norm(x: Tensor) -> bool:
    """Whether group norm may read `x` in channels-last, where PyTorch's CPU kernel loses accuracy on large images."""
    return not x.is_cpu or x.shape[2:].numel() <= _FEW_PIXELS


def for_group_norm(x: Tensor) -> Tensor:
    """`x` in a layout in which its group norm is accurate."""
    return x if suits_group_norm(x) else x.contiguous()


def is_view_error(error: BaseException) -> bool:
    return isinstance(error, RuntimeError) and "view size is not compatible" in str(error)
