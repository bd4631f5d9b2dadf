"""Quicker forms of three things that a BF16 training step on a CPU spends its time on."""

from collections.abc import Callable
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from bf16lab.core import _torch
from bf16lab.core.modes import Autocast
from bf16lab.transforms.eager.operators import OperatorMode
from bf16lab.transforms.eager.relayout import Relaid, is_eager
from bf16lab.transforms.graph.backends.onednn.attention import prepared_mask
from bf16lab.transforms.training.interaction import gram

#: A smaller tensor gets PyTorch's own dropout.
_LEAST_ELEMENTS = 1 << 15
_LEVELS = 1 << 16


def _suits(x: Any, p: Any) -> bool:
    plain = type(x) in (Tensor, Relaid) and x.is_cpu and x.layout == torch.strided and not x.is_nested
    return plain and x.dtype in (torch.float32, torch.bfloat16) and isinstance(p, float) and 0.01 <= p <= 0.99


def _dropped(x: Tensor, p: float) -> Tensor:
    """Each random number decides four elements, by 16 bits each. PyTorch draws one for every element."""
    dropped = round(p * _LEVELS)
    bits = torch.empty(-(-x.numel() // 4), dtype=torch.int64, device=x.device).random_(-(2**63), None)
    levels = bits.view(torch.int16)[: x.numel()].view(x.shape)
    kept = torch.ge(levels, dropped - _LEVELS // 2, out=torch.empty(x.shape, dtype=x.dtype, device=x.device))
    return (x * kept).mul_(_LEVELS / (_LEVELS - dropped))


def _dropout(input: Any, p: Any = 0.5, training: bool = True, inplace: bool = False) -> Tensor | None:  # noqa: A002
    wanted = training and not inplace and _suits(input, p) and input.numel() >= _LEAST_ELEMENTS
    return _dropped(input, p) if wanted else None


def _attention(
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any = None,
    dropout_p: Any = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor | None:
    """With dropout, PyTorch has no fused kernel and works in FP32 throughout. Here only the scores are FP32."""
    if not all(
        _suits(x, dropout_p) and x.ndim == 4 and x.shape[:2] == query.shape[:2] for x in (query, key, value)
    ):
        return None
    if query.shape[:3].numel() * key.shape[2] < _LEAST_ELEMENTS or (is_causal and attn_mask is not None):
        return None
    mask = prepared_mask(attn_mask, is_causal, query, key)
    if mask.blind:
        return None
    with Autocast("cpu", None):
        scores = (query.float() * (query.shape[3] ** -0.5 if scale is None else scale)) @ key.float().mT
        shares: Tensor = (scores if mask.bias is None else scores.add_(mask.bias)).softmax(-1)
        return torch.matmul(_dropped(shares.bfloat16(), dropout_p), value.bfloat16())


_SHORTCUTS: dict[object, Callable[..., Tensor | None]] = {
    F.dropout: _dropout,
    F.scaled_dot_product_attention: _attention,
    **dict.fromkeys((torch.bmm, Tensor.bmm, torch.matmul, Tensor.matmul, Tensor.__matmul__), gram),
}


class Shortcuts(OperatorMode):
    handled: ClassVar[set[Any]] = {*OperatorMode.handled, *_SHORTCUTS}

    def handle(self, func: Any, types: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if func in _SHORTCUTS and _applies() and (result := _SHORTCUTS[func](*args, **kwargs)) is not None:
            return result
        return super().handle(func, types, args, kwargs)


def _applies() -> bool:
    """Checkpointed code runs again in backward, and must do the same both times."""
    if not is_eager():
        return False
    lowered = torch.is_autocast_enabled("cpu") and torch.get_autocast_dtype("cpu") == torch.bfloat16
    return lowered and torch.is_grad_enabled() and not (_torch.in_backward() or _torch.saving_is_hooked())
