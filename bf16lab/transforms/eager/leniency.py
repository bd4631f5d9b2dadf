"""Let code that was written for FP32 and the native layout run in 16 bits and channels-last."""

from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

from bf16lab.core.modes import LOW_DTYPES
from bf16lab.transforms.eager import promotion
from bf16lab.transforms.eager.layout import is_view_error


class Lenient(TorchFunctionMode):
    """Inside, an operator that refuses a dtype or a layout is called again with one that it accepts.

    Operators check their arguments before they write anything, so the second try is safe.
    """

    def __init__(self) -> None:
        super().__init__()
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


def may_need_leniency(error: BaseException) -> bool:
    """Whether `Lenient` might have prevented this error."""
    refused_by_numpy = isinstance(error, TypeError) and "ScalarType" in str(error)
    return refused_by_numpy or is_view_error(error) or promotion.is_dtype_error(error)
