"""Let code that was written for FP32 and the native layout run in 16 bits and channels-last."""

from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from bf16lab.core import _torch
from bf16lab.core.modes import LOW_DTYPES
from bf16lab.transforms.eager import promotion
from bf16lab.transforms.eager.layout import (
    channels_last_format,
    for_group_norm,
    is_channels_last,
    is_view_error,
)
from bf16lab.transforms.eager.relayout import GROUP_NORMS

#: These give a view of a contiguous tensor, and a copy of a channels-last one.
_VIEWS_IF_THEY_CAN = {
    *(Tensor.flatten, Tensor.reshape, Tensor.reshape_as, Tensor.ravel, Tensor.contiguous),
    *(torch.flatten, torch.reshape, torch.ravel),
}


class Lenient(TorchFunctionMode):
    """Inside, an operator that refuses a dtype or a layout is called again with one that it accepts.

    Operators check their arguments before they write anything, so the second try is safe.
    """

    def __init__(self, given: list[Any], channels_last: bool) -> None:
        """`given` is the call's inputs. `channels_last` says whether the recipe changes the layout of convs."""
        super().__init__()
        # With a channels-last input, the original's convs give that layout too.
        inputs = [part for part in given if isinstance(part, Tensor)]
        self.channels_last = channels_last and not any(map(is_channels_last, inputs))
        #: The tensors that were made contiguous so that a view could be taken, by storage.
        self.viewed: dict[int, Tensor] = {}
        #: Whether any operator needed this mode, and whether one was a view of a channels-last tensor.
        self.needed = self.relaid = False
        #: The operators that refused 16 bits.
        self.widened: set[str] = set()
        #: The arguments that want gradients, by id.
        self.differentiable: dict[int, Tensor] = {}

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        for arg in args:
            if isinstance(arg, Tensor) and arg.requires_grad:
                self.differentiable[id(arg)] = arg
        if self.channels_last and args and isinstance(args[0], Tensor) and _torch.is_plain(args[0]):
            self._keep_views(func, args, kwargs)
        if self.channels_last and func in GROUP_NORMS and args:
            self.needed, args = True, (for_group_norm(args[0]), *args[1:])
        if func in promotion.WRITES and any(
            t.dtype in LOW_DTYPES.values() for t in promotion.tensors_in(args, kwargs)
        ):
            self.needed = True
            return promotion.call_promoting(func, args, kwargs)
        if func in (Tensor.numpy, Tensor.__array__) and args[0].dtype in LOW_DTYPES.values():
            self.needed = True
            return func(args[0].float(), *args[1:], **kwargs)
        try:
            return func(*args, **kwargs)
        except (RuntimeError, ValueError) as error:
            is_view = func in (Tensor.view, Tensor.view_as) and is_view_error(error)
            if not is_view and not promotion.refused_dtypes(error, func, args, kwargs):
                raise
        self.needed = True
        if not is_view:
            self.widened.add(getattr(func, "__name__", str(func)))
            return promotion.call_in_one_dtype(func, args, kwargs)
        self.relaid = True
        # Changing the tensor itself keeps writes through the view visible in it.
        args[0].data = args[0].contiguous()
        return func(*args, **kwargs)

    def _keep_views(self, func: Any, args: Any, kwargs: dict[str, Any]) -> None:
        """Let a write reach all that it would reach in the original. Only such a write makes that needed."""
        tensor = args[0]
        if func in _VIEWS_IF_THEY_CAN and "memory_format" not in kwargs and tensor.ndim in (4, 5):
            if tensor.is_contiguous(memory_format=channels_last_format(tensor)) and not _torch.is_aliased(
                tensor
            ):
                tensor.data = tensor.contiguous()
                self.viewed[_torch.storage_identity(tensor)] = tensor
        elif self.viewed and promotion.written_by(func, args, kwargs) is tensor:
            self.needed = self.needed or _torch.storage_identity(tensor) in self.viewed


def may_need_leniency(error: BaseException) -> bool:
    """Whether `Lenient` might have prevented this error."""
    refused_by_numpy = isinstance(error, TypeError) and "ScalarType" in str(error)
    return refused_by_numpy or is_view_error(error) or promotion.is_dtype_error(error)
