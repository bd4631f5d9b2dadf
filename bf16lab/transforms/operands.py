"""Weights that keep a converted copy for the matmuls and convolutions that read them."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from bf16lab import _torch
from bf16lab.transforms.layout import channels_last_format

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


class Operand(nn.Parameter):
    """An FP32 weight. Matmuls and convs get its converted copy; any other reader sees FP32.

    The copy is made on first use and again after the weight is written. It is in low precision only
    while autocast is on, so the numerics are autocast's, also for a tied weight with one FP32 reader.
    """

    precast: bool
    channels_last: bool
    copies: dict[tuple[torch.dtype, bool], tuple[int, Tensor]]

    @classmethod
    def wrap(cls, weight: Tensor, *, precast: bool, channels_last: bool) -> "Operand":
        operand = cls(weight.detach(), requires_grad=False)
        operand.precast, operand.channels_last, operand.copies = precast, channels_last, {}
        return operand

    def _converted(self, conv: bool) -> Tensor:
        device = self.device.type
        lower = self.precast and torch.is_autocast_enabled(device)
        key = torch.get_autocast_dtype(device) if lower else self.dtype, conv and self.channels_last
        made = self.copies.get(key)
        if made is None or made[0] != _torch.version(self):
            layout = channels_last_format(self) if key[1] else torch.preserve_format
            made = self.copies[key] = _torch.version(self), self.detach().to(key[0], memory_format=layout)
        return made[1]

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        with _torch.plain_dispatch():
            if func in READERS:
                conv = func in _CONVS
                args = [Operand._converted(a, conv) if type(a) is Operand else a for a in args]
            return func(*args, **(kwargs or {}))

    def __reduce_ex__(self, protocol: Any) -> Any:
        return nn.Parameter, (self.detach(), False)

    def __deepcopy__(self, memo: dict[int, Any]) -> nn.Parameter:
        return nn.Parameter(self.detach().clone(), requires_grad=False)
