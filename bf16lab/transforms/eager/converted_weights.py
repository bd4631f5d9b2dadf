"""Weights that keep a converted copy for the model's own calls, and are exact to every other reader."""

import sys
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.fx.node import map_aggregate

from bf16lab.core import _torch
from bf16lab.transforms.eager.layout import channels_last_format
from bf16lab.transforms.modules.sharing import TensorSnapshot, lazy_copy

_CONVS = {getattr(torch, f"{name}{rank}d") for name in ("conv", "conv_transpose") for rank in (1, 2, 3)}
_MATMULS = {F.linear, F.multi_head_attention_forward, Tensor.__matmul__, Tensor.__rmatmul__} | {
    getattr(owner, name) for owner in (torch, Tensor) for name in ("matmul", "mm", "addmm", "bmm", "baddbmm")
}
READERS = _CONVS | _MATMULS

_PROPERTIES = (
    "shape dtype device ndim layout itemsize nbytes grad grad_fn is_leaf requires_grad retains_grad "
    "is_sparse is_nested is_meta is_cpu is_cuda is_quantized"
)
_METHODS = (
    "size dim numel nelement element_size is_floating_point is_complex requires_grad_ register_hook "
    "register_post_accumulate_grad_hook __len__ __hash__"
)
#: What can be asked of a weight without its values.
BLIND = {
    *(getattr(getattr(Tensor, name), way) for name in _PROPERTIES.split() for way in ("__get__", "__set__")),
    *(getattr(Tensor, name) for name in _METHODS.split()),
    *(torch.is_complex, torch.is_floating_point, torch.numel),
}
#: These mean the weight itself, and never its converted copy.
_ON_THE_WEIGHT = (BLIND - {Tensor.dtype.__get__}) | {  # type: ignore[attr-defined]
    *(Tensor.data.__get__, Tensor.data.__set__, Tensor.__setitem__),  # type: ignore[attr-defined]
    *(torch.autograd.grad, torch.autograd.backward),
}


class Conversion(NamedTuple):
    """How the model's own calls read a weight."""

    #: Matmuls and convs read it in autocast's dtype.
    precast: bool = False
    channels_last: bool = False
    #: Every operator reads it in this dtype, as after `model.to(dtype)`.
    dtype: torch.dtype | None = None


class _Copy(NamedTuple):
    weight: "ConvertedTensor"
    source: TensorSnapshot
    value: Tensor
    version: int


class _ThisThread(threading.local):
    #: The copies that the current call has handed out, or None outside a call.
    handed_out: list[_Copy] | None = None
    #: Whether the call is inside a module that is kept in FP32.
    kept = False


THIS_THREAD = _ThisThread()


class ConvertedTensor(Tensor):
    """A weight whose converted copy is made on first use, and again after any write to the weight."""

    _conversion: Conversion
    _copies: dict[tuple[torch.dtype, bool], _Copy]

    def _converted(self, func: Any, handed_out: list[_Copy]) -> Tensor:
        conversion = self._conversion
        dtype = own = self.dtype
        if conversion.dtype is not None:
            dtype = torch.float32 if THIS_THREAD.kept else conversion.dtype
        if conversion.precast and func in READERS:
            device = "cpu" if self.is_cpu else self.device.type
            dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else dtype
        relaid = conversion.channels_last and func in _CONVS
        if dtype == own and not relaid:
            return self
        if self.requires_grad and torch.is_grad_enabled():
            return self.to(dtype)
        made = self._copies.get((dtype, relaid))
        if made is not None and conversion.dtype is not None:
            write_back(made)
        if made is None or (not made.source.is_unmoved(0) and made.source.changed()):
            with torch.inference_mode(False), _torch.without_dispatch_modes():
                source = TensorSnapshot(self)
            with torch.inference_mode(False):
                layout = channels_last_format(self) if relaid else torch.preserve_format
                value = Tensor.detach(self).to(dtype, memory_format=layout, copy=dtype != own)
            made = self._copies[dtype, relaid] = _Copy(self, source, value, _torch.version(value))
        if func not in READERS:
            handed_out.append(made)
        return made.value

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        handed_out, kwargs = THIS_THREAD.handed_out, kwargs or {}
        with _torch.plain_dispatch():
            if handed_out is None or func in _ON_THE_WEIGHT:
                return func(*args, **kwargs)

            def read(value: Any) -> Any:
                return value._converted(func, handed_out) if isinstance(value, ConvertedTensor) else value  # noqa: SLF001

            if func in READERS and not kwargs:
                return func(*map(read, args))
            name = getattr(func, "__name__", "")
            written = 1 if name.endswith("_") and not name.endswith("__") else 0
            others, kwargs = map_aggregate((args[written:], kwargs), read)
            return func(*args[:written], *others, **kwargs)

    def detach(self) -> Tensor:
        detached = super().detach()
        # `nn.Parameter(weight)` insists that a subclass detaches to its own type.
        if sys._getframe(1).f_code is nn.Parameter.__new__.__code__:  # noqa: SLF001
            return converted_on_use(nn.Parameter(detached), self._conversion, type(self))
        return detached

    def _plain(self, value: Tensor) -> Tensor:
        return nn.Parameter(value, self.requires_grad) if isinstance(self, nn.Parameter) else value

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._plain(self.data).__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self._plain(lazy_copy(self))


class ConvertedParameter(ConvertedTensor, nn.Parameter):
    """A `ConvertedTensor` that is a parameter."""


def converted_on_use(weight: Tensor, conversion: Conversion, kind: type | None = None) -> Tensor:
    """Make a plain tensor or parameter a `ConvertedTensor`, in place, so that all who hold it see that."""
    weight.__class__ = kind or (ConvertedParameter if isinstance(weight, nn.Parameter) else ConvertedTensor)
    vars(weight).update(_conversion=conversion, _copies={})
    return weight


def converted_copies(weight: Tensor) -> list[Tensor]:
    """The copies that a weight holds now."""
    return [made.value for made in vars(weight).get("_copies", {}).values()]


def write_back(made: _Copy) -> None:
    """Carry into a weight what the model wrote to a view of its copy."""
    if _torch.version(made.value) != made.version:
        with _torch.plain_functions(), torch.no_grad():
            before = made.source.copies[0].to(made.value.dtype)
            weight = made.weight.data
            weight.copy_(torch.where(made.value != before, made.value, weight))
            vars(made.weight)["_copies"].clear()
