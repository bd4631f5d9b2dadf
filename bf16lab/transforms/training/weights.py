"""FP32 parameters that hand a 16-bit copy to the matmuls and convs that read them."""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from bf16lab.core import _torch
from bf16lab.core.allocation import converted
from bf16lab.transforms.eager.converted_weights import BLIND, READERS
from bf16lab.transforms.eager.layout import suggests_channels_last
from bf16lab.transforms.eager.promotion import tensors_in
from bf16lab.transforms.eager.relayout import CONV_RANKS, Relaid, is_eager


class Weight(nn.Parameter):
    """The user's own parameter object, with its class changed. Optimizers and tied modules keep their reference.

    Its own storage always holds its value, so every reader is right, also one that `__torch_function__`
    never sees. Any use but a matmul or conv is taken for a write, since PyTorch does not count writes
    through `.data`.
    """

    low_dtype: torch.dtype
    low_layout: torch.memory_format
    #: Whether the 16-bit copy is kept. If not, it lives only as long as a backward needs it.
    keeps_copy: bool
    low: Tensor | None
    #: In place of `low` where that is not kept: a weak reference to its storage, and its strides.
    lent: tuple[Callable[[], Any], tuple[int, ...]] | None
    #: The parameter's version when the copy was made. None if it may have been written since.
    low_version: int | None

    @classmethod
    def adopt(cls, weight: Any, dtype: torch.dtype, layout: torch.memory_format, keeps_copy: bool) -> None:
        weight.__class__ = cls
        weight.low_dtype, weight.low_layout, weight.keeps_copy = dtype, layout, keeps_copy
        weight.low = weight.lent = weight.low_version = None

    def refresh(self) -> None:
        """After a step: bring a kept copy up to date."""
        self.low_version = None
        with _torch.plain_dispatch():
            if self.low is not None and self.dtype == torch.float32 and not self._can_change_unseen():
                self._copy()

    def _can_change_unseen(self) -> bool:
        """Whether a view, another process or a NumPy array has the storage. The last makes it unresizable."""
        shared = self.is_cpu and self.is_shared()  # type: ignore[no-untyped-call]
        return shared or _torch.is_aliased(self) or not self.untyped_storage().resizable()

    def _copy(self) -> Tensor:
        version = None if self._can_change_unseen() else _torch.version(self)
        current, low = version is not None and version == self.low_version, self.low
        if current and low is not None:
            return low
        with torch.inference_mode(False), torch.no_grad():
            if current and self.lent is not None and (storage := self.lent[0]()) is not None:
                return self.new_empty(0, dtype=self.low_dtype).set_(storage, 0, self.shape, self.lent[1])
            # A pending backward may still need the old values.
            if low is None or _torch.is_aliased(low) or (low.shape, low.device) != (self.shape, self.device):
                low = converted(self.detach(), self.low_dtype, self.low_layout)
            else:
                low.copy_(self)
        if self.keeps_copy:
            self.low = low
        else:
            self.lent = weakref.ref(low.untyped_storage()), low.stride()
        self.low_version = version
        return low

    def lowered_for(self, func: Any, args: Any) -> Tensor | None:
        """The 16-bit copy for this call of a matmul or conv. None if the call needs the weight itself."""
        device = self.device.type
        lower = torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device) == self.low_dtype
        if not (lower and func in READERS and self.dtype == torch.float32 and is_eager()):
            return None
        low = self._copy()
        if func not in CONV_RANKS or (args and args[0].ndim == low.ndim and suggests_channels_last(args[0])):
            return low
        # The copy's layout must not be what decides that of the result.
        if suggests_channels_last(low) and not suggests_channels_last(self):
            return low.clone(memory_format=torch.contiguous_format)
        return low

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if len(types) > 1 and Relaid in types:
            return NotImplemented
        with _torch.plain_dispatch():
            if func in BLIND:
                return func(*args, **kwargs)
            if func in READERS and "out" not in kwargs:
                operands = [_as_operand(arg, func, args) for arg in args]
                return func(*operands, **{name: _as_operand(arg, func, args) for name, arg in kwargs.items()})
            for tensor in tensors_in(args, kwargs):
                if type(tensor) is Weight:
                    tensor.low_version = None
            return func(*args, **kwargs)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return nn.Parameter, (self.detach(), self.requires_grad)

    def __deepcopy__(self, memo: dict[int, Any]) -> nn.Parameter:
        return nn.Parameter(self.detach().clone(), self.requires_grad)


def _as_operand(value: Any, func: Any, args: Any) -> Any:
    low = value.lowered_for(func, args) if type(value) is Weight else None
    return value if low is None else _Lowered.apply(value, low)  # type: ignore[no-untyped-call]


def as_operands(func: Any, args: Any, tensors: list[Tensor]) -> list[Tensor]:
    """The values that this call should read for `tensors`: a weight's 16-bit copy, where that will do."""
    if torch.compiler.is_dynamo_compiling():
        return [tensor.detach() for tensor in tensors]
    with _torch.plain_dispatch():
        lows = [t.lowered_for(func, args) if type(t) is Weight else None for t in tensors]
        return [t.detach() if low is None else low for t, low in zip(tensors, lows, strict=True)]


class _Lowered(torch.autograd.Function):
    """One use of a weight. Autograd widens each use's gradient, so their sum is taken in FP32."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor, low: Tensor) -> Tensor:
        return low.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        layout = torch.contiguous_format if gradient.ndim > 3 else torch.preserve_format
        return converted(gradient, torch.float32, layout), None
