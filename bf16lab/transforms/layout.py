"""The channels-last layout, for code that was not written for it."""

from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

_SPATIAL_RANK = {
    getattr(torch, f"{name}{rank}d"): rank + 2 for name in ("conv", "conv_transpose") for rank in (2, 3)
}


def channels_last_format(tensor: Tensor) -> torch.memory_format:
    """The channels-last format for a tensor's rank, where there is one."""
    return {4: torch.channels_last, 5: torch.channels_last_3d}.get(tensor.ndim, torch.preserve_format)


def is_channels_last(tensor: Tensor) -> bool:
    """Also true of a slice or flattened view of such a tensor: its second dimension is the innermost."""
    plain = tensor.layout == torch.strided and not tensor.is_nested
    return plain and tensor.ndim > 2 and tensor.stride(1) == 1 and not tensor.is_contiguous()


def is_view_error(error: BaseException) -> bool:
    return isinstance(error, RuntimeError) and "view size is not compatible" in str(error)


class ContiguousViews(TorchFunctionMode):
    """Makes a channels-last tensor contiguous where the model takes a `.view()` that needs it."""

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        try:
            return func(*args, **(kwargs or {}))
        except RuntimeError as error:
            if func not in (Tensor.view, Tensor.view_as) or not is_view_error(error):
                raise
        # Changing the tensor itself keeps writes through the view visible in it.
        args[0].data = args[0].contiguous()
        return func(*args, **(kwargs or {}))


class ChannelsLast(ContiguousViews):
    """Also gives each conv a channels-last input, so that no weight has to change its layout."""

    def __init__(self, enabled: bool = True) -> None:
        super().__init__()
        self.enabled = enabled

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func in _SPATIAL_RANK and self.enabled and args and args[0].ndim == _SPATIAL_RANK[func]:
            args = args[0].to(memory_format=channels_last_format(args[0])), *args[1:]
        return super().__torch_function__(func, types, args, kwargs)
