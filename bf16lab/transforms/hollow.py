"""A parameter that has given up its memory, because a graph holds its value in another form."""

import threading
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from bf16lab import _torch, trees
from bf16lab.transforms.operands import BLIND, Operand

#: The attribute under which a low-precision weight may keep (its version, its FP32 value).
ORIGINAL = "_bf16lab_original"
_FILLING = threading.RLock()
_PLACE = {getattr(Tensor, name).__get__ for name in ("device", "is_cpu", "is_meta")}
_BLIND = {*BLIND, Tensor.is_inference}


class Hollow(Operand):
    """It answers questions about its shape and type. Whatever needs its values makes it what it was before.

    As a subclass, it sees a call before an `Operand` among the same arguments does.
    """

    before: type[nn.Parameter]
    recover: Callable[[], Tensor]
    source: "weakref.ref[Tensor]"

    @classmethod
    def adopt(cls, weight: Any, recover: Callable[[], Tensor], source: Tensor) -> None:
        """`recover` gives the value as the graph holds it. `source` is the user's own parameter."""
        with _torch.plain_dispatch():
            # Code that gets past `__torch_function__` then finds no values, and so no wrong ones.
            _torch.become(weight, torch.empty_like(weight, device="meta"))
            getattr(weight, "copies", {}).clear()
            if hasattr(weight, ORIGINAL):
                setattr(weight, ORIGINAL, (_torch.version(weight), None))
        weight.before, weight.recover, weight.source = type(weight), recover, weakref.ref(source)
        weight.__class__ = cls

    def value(self) -> Tensor:
        """A new FP32 tensor. The bits that rounding took are those of the user's parameter, if that is unchanged."""
        with torch.inference_mode(False), torch.no_grad():
            held, source = self.recover(), self.source()
            comparable = type(source) is nn.Parameter and source.device == held.device
            exact = source is not None and comparable and torch.equal(source.to(held.dtype), held)
            value: Any = source if exact else held
            return value.detach().to(torch.float32, memory_format=torch.contiguous_format, copy=True)  # type: ignore[no-any-return]

    def fill(self) -> None:
        with _FILLING, _torch.plain_dispatch(), torch.inference_mode(False):
            if type(self) is Hollow:
                value = self.value()
                _torch.become(self, value.to(self.dtype))
                if hasattr(self, ORIGINAL):
                    setattr(self, ORIGINAL, (_torch.version(self), value))
                self.__class__ = self.before  # type: ignore[assignment]
                del self.before, self.recover, self.source

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func in _PLACE:
            return func(torch.empty(0, device="cpu"))
        if func in _BLIND:
            with _torch.plain_dispatch():
                return func(*args, **(kwargs or {}))
        for part in trees.parts([args, kwargs]):
            if isinstance(part, Hollow):
                Hollow.fill(part)
        return func(*args, **(kwargs or {}))

    def __reduce_ex__(self, protocol: Any) -> Any:
        return nn.Parameter, (self.value().to(self.dtype), False)

    def __deepcopy__(self, memo: dict[int, Any]) -> nn.Parameter:
        return nn.Parameter(self.value().to(self.dtype), requires_grad=False)


def value_if_hollow(tensor: Tensor) -> Tensor | None:
    with _FILLING:
        return tensor.value() if isinstance(tensor, Hollow) else None
