"""Parameters that look like FP32 from outside, and hand a 16-bit form to the matmuls and convs that read them."""

import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from bf16lab import _torch
from bf16lab.allocation import converted
from bf16lab.recipe import Update
from bf16lab.transforms.operands import BLIND, READERS
from bf16lab.transforms.training import halves


class Weight(nn.Parameter):
    """The user's own parameter object, with its class changed. Optimizers and tied modules keep their reference.

    Its value is in one of two states. *Whole*, it is in the parameter's own FP32 storage, and `low` is a
    copy. *Apart*, it is `low` and `rest`, and the parameter holds one NaN. Anything but a matmul or conv
    makes it whole and is taken for a write, since PyTorch does not count writes through `.data`.
    """

    update: Update
    #: Made on first use.
    low: Tensor | None
    low_dtype: torch.dtype
    low_layout: torch.memory_format
    rest: Tensor | None
    #: The FP32 strides while the weight is apart, and None while it is whole.
    strides: tuple[int, ...] | None
    stale: bool
    #: The model itself reads the FP32 value, as a tied embedding does, so the weight stays whole.
    pinned: bool

    @classmethod
    def adopt(cls, weight: Any, update: Update, dtype: torch.dtype, layout: torch.memory_format) -> None:
        weight.__class__ = cls
        weight.update, weight.low_dtype, weight.low_layout = update, dtype, layout
        weight.low = weight.rest = weight.strides = None
        weight.stale, weight.pinned = True, False
        if update != "master":
            weight.settle()

    @property
    def apart(self) -> bool:
        return self.strides is not None

    def value(self) -> Tensor:
        """The FP32 value, for reading. The weight stays as it is."""
        with _torch.plain_dispatch():
            if self.strides is None or self.low is None:
                return self.detach()
            whole = torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device=self.device)
            return halves.join(self.low, self.rest, whole)

    def make_whole(self) -> None:
        self.stale = True
        if self.apart:
            with _torch.plain_dispatch(), torch.inference_mode(False):
                self.data = self.value()
            self.strides = self.rest = None

    def settle(self) -> None:
        """After a step: bring the 16-bit form up to date, and let go of the FP32 storage if the update allows."""
        with _torch.plain_dispatch(), torch.no_grad():
            if self.apart or self.dtype != torch.float32:
                return
            lossy = self.update == "plain" and self.requires_grad
            # Whoever holds a view, such as a state dict, expects it to follow the weight.
            if not (lossy or self.update == "split") or self.pinned or _torch.is_aliased(self):
                if lossy:
                    self.copy_(self.to(self.low_dtype))
                if self.low is not None and not self.pinned:
                    self._refresh()
                return
            self.rest = None if lossy else torch.empty_like(self, dtype=torch.int16)
            halves.split_(self.detach().clone(), self._free_buffer(), self.rest)
            self.strides = self.stride()
            self.data = self.new_full((), math.nan).expand(self.shape)

    def _free_buffer(self) -> Tensor:
        """`low`, or a new one where a pending backward still needs it."""
        low = self.low
        if low is None or _torch.is_aliased(low) or (low.shape, low.device) != (self.shape, self.device):
            with torch.inference_mode(False):
                self.low = low = torch.empty_like(self, dtype=self.low_dtype, memory_format=self.low_layout)
        return low

    def _refresh(self) -> Tensor:
        if self.low is None or (self.stale and not self.apart):
            self._free_buffer().copy_(self.detach())
            self.stale = _torch.is_aliased(self)  # A view can be written at any time.
        assert self.low is not None
        return self.low

    def _operand(self) -> Tensor:
        device = self.device.type
        lower = torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device) == self.low_dtype
        if not lower or self.dtype != torch.float32:
            self.make_whole()
            return self
        return _Lowered.apply(self, self._refresh())  # type: ignore[no-any-return,no-untyped-call]

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        with _torch.plain_dispatch():
            if func in BLIND:
                return func(*args, **kwargs)
            if func in READERS and "out" not in kwargs:
                args = [_as_operand(arg) for arg in args]
                return func(*args, **{name: _as_operand(arg) for name, arg in kwargs.items()})
            for weight in _weights_in((args, kwargs.values())):
                weight.make_whole()
                weight.pinned |= torch.is_grad_enabled() and torch.is_autocast_enabled(weight.device.type)
            return func(*args, **kwargs)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return nn.Parameter, (self.value(), self.requires_grad)

    def __deepcopy__(self, memo: dict[int, Any]) -> nn.Parameter:
        return nn.Parameter(self.value().clone(), self.requires_grad)


def _as_operand(value: Any) -> Any:
    return Weight._operand(value) if type(value) is Weight else value  # noqa: SLF001


def _weights_in(groups: Iterable[Iterable[Any]]) -> Iterator[Weight]:
    for group in groups:
        for value in group:
            if type(value) is Weight:
                yield value
            elif isinstance(value, (list, tuple)):
                yield from _weights_in([value])


class _Lowered(torch.autograd.Function):
    """One use of a weight. Autograd widens each use's gradient, so their sum is taken in FP32."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor, low: Tensor) -> Tensor:
        return low.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        layout = torch.contiguous_format if gradient.ndim > 3 else torch.preserve_format
        return converted(gradient, torch.float32, layout), None
