"""Gradient scaling for FP16, which nothing outside a matmul or conv can see.

Each such product returns FP32. Its backward multiplies the gradient by a power of two before rounding it to
FP16, and divides its own results by the same. So every gradient between two operators is the true one.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from bf16lab import _torch
from bf16lab.transforms.operands import READERS
from bf16lab.transforms.operators import OperatorMode, call_script
from bf16lab.transforms.promotion import call_in_fp32, tensors_in
from bf16lab.transforms.training.weights import as_operands

#: FP16 reaches 2**16, which leaves a product room to sum such gradients.
LARGEST_SCALE = 2.0**8
SMALLEST_SCALE = 2.0**-16
#: Good steps after which a lowered scale doubles, as in `torch.amp.GradScaler`.
_GROWTH_INTERVAL = 2000

_NAMES = """addbmm addmv addr mv einsum tensordot inner chain_matmul bilinear prelu conv_tbc convolution
lstm gru rnn_tanh rnn_relu lstm_cell gru_cell rnn_tanh_cell rnn_relu_cell"""
#: What autocast may run in FP16.
_PRODUCTS = {
    *READERS,
    *(getattr(owner, name, None) for owner in (torch, Tensor) for name in _NAMES.split()),
    *(F.scaled_dot_product_attention, torch.linalg.matmul, torch.linalg.multi_dot, torch.linalg.vecdot),
}
_ADDING = {
    getattr(owner, name)
    for owner in (torch, Tensor)
    for name in ("addmm", "addbmm", "baddbmm", "addmv", "addr")
}


@dataclass(eq=False)
class LossScale:
    #: Each gradient is scaled to about this L2 norm before it is rounded to FP16, or less for large inputs.
    scale: float = LARGEST_SCALE
    good_steps: int = 0

    def accepts(self, gradients: Iterable[Tensor]) -> bool:
        """Whether a step may use these gradients. The scale halves if not."""
        sums = [(g.coalesce().values() if g.is_sparse else g).sum() for g in gradients]
        if sums and not torch.stack(sums).isfinite().all():
            self.scale, self.good_steps = max(self.scale / 2, SMALLEST_SCALE), 0
            return False
        self.good_steps += 1
        if self.good_steps >= _GROWTH_INTERVAL:
            self.scale, self.good_steps = min(self.scale * 2, LARGEST_SCALE), 0
        return True


class ScaledProducts(OperatorMode):
    handled: ClassVar[set[Any]] = {*OperatorMode.handled, *_PRODUCTS}

    def __init__(self, channels_last: bool, scale: LossScale, device_type: str) -> None:
        super().__init__(channels_last)
        self.scale, self.device_type = scale, device_type

    def run(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        device, compiling = self.device_type, torch.compiler.is_dynamo_compiling()
        scripted = func is call_script
        if not (func in _PRODUCTS or scripted) or "out" in kwargs or not torch.is_autocast_enabled(device):
            return super().run(func, args, kwargs)
        if torch.get_autocast_dtype(device) != torch.float16:
            return super().run(func, args, kwargs)
        if scripted or (not compiling and _torch.is_transforming()):
            return call_in_fp32(func, args, kwargs)  # Their gradients cannot be scaled.
        sources = [tensor for tensor in tensors_in(args, kwargs) if tensor.requires_grad]
        scalable = all(t.layout == torch.strided and not t.is_nested and not t.is_complex() for t in sources)
        if not (sources and scalable and torch.is_grad_enabled()):
            return _torch.traceable_map(_widened, super().run(func, args, kwargs))
        return self._run_scaled(func, args, kwargs, sources)

    def _run_scaled(self, func: Any, args: Any, kwargs: dict[str, Any], sources: list[Tensor]) -> Any:
        sources = [t for i, t in enumerate(sources) if not any(t is earlier for earlier in sources[:i])]
        kept: list[Tensor] = []
        values = as_operands(func, args, sources)
        tensors = tensors_in(args, kwargs)
        # What such a product adds may be a mask, with infinities.
        norm = self.scale.scale / _magnitude(tensors[1:3] if func in _ADDING else tensors[:2])
        link, *operands = _Unscale.apply(kept, values, *sources)  # type: ignore[no-untyped-call]
        args, kwargs = _replaced((args, kwargs), sources, operands)
        output = super().run(func, args, kwargs)
        results = [tensor for tensor in tensors_in([output], {}) if tensor.requires_grad]
        scaled = _Scale.apply(kept, norm, link, *results)  # type: ignore[no-untyped-call]
        return _replaced(output, results, scaled)


def _magnitude(operands: list[Tensor]) -> Tensor:
    """The largest root mean square among the activations, and at least 1. A weight's gradient grows with it."""
    largest = torch.ones((), dtype=torch.float32, device=operands[0].device)
    for tensor in operands:
        dense = tensor.layout == torch.strided and not tensor.is_nested
        if dense and tensor.is_floating_point() and not isinstance(tensor, nn.Parameter):
            size = torch.linalg.vector_norm(tensor.detach().float()) / max(tensor.numel(), 1) ** 0.5
            largest = torch.maximum(largest, size)
    return largest


def _widened(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.dtype == torch.float16 else tensor


def _replaced(value: Any, old: list[Tensor], new: list[Tensor]) -> Any:
    if type(value) in (list, tuple):
        return type(value)([_replaced(part, old, new) for part in value])
    if type(value) is dict:
        return {name: _replaced(part, old, new) for name, part in value.items()}
    for before, after in zip(old, new, strict=True):
        if value is before:
            return after
    return value


def _with_gradient_of(gradient: Tensor, value: Tensor) -> Tensor:
    """`value`, through which a second backward passes unchanged. One factor then serves both backwards."""
    if not (torch.is_grad_enabled() and gradient.requires_grad):
        return value
    with torch.no_grad():  # Batched gradients have no `detach`.
        value, constant = value.clone(), gradient.clone()
    return value + (gradient - constant)


class _Scale(torch.autograd.Function):
    """After a product: its results in FP32. The factor goes to `_Unscale` as the gradient of `link`."""

    @staticmethod
    def forward(ctx: Any, kept: list[Tensor], norm: Tensor, link: Tensor, *results: Tensor) -> Any:
        ctx.kept, ctx.norm = kept, norm
        return tuple(r.to(torch.promote_types(r.dtype, torch.float32), copy=True) for r in results)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Any:
        if ctx.kept:
            factor = ctx.kept[0]
        else:
            with torch.no_grad():
                norm: Any = sum(torch.linalg.vector_norm(gradient) for gradient in gradients)
                factor = torch.exp2(torch.log2(ctx.norm / norm).floor().clamp(max=80)).float()
            if torch.is_grad_enabled():  # The graph of this backward will hold the factor.
                ctx.kept.append(factor)
        return None, None, factor, *(_with_gradient_of(g, g * factor) for g in gradients)


class _Unscale(torch.autograd.Function):
    """Before a product: the `values` that it reads in place of `sources`."""

    @staticmethod
    def forward(ctx: Any, kept: list[Tensor], values: list[Tensor], *sources: Tensor) -> Any:
        ctx.kept = kept
        ctx.relaid = [value.dtype != source.dtype for value, source in zip(values, sources, strict=True)]
        if not torch.compiler.is_dynamo_compiling():
            ctx.set_materialize_grads(False)
        return torch.zeros((), dtype=torch.float32, device=values[0].device), *(v.detach() for v in values)

    @staticmethod
    def backward(ctx: Any, factor: Tensor, *gradients: Tensor | None) -> Any:
        factor = ctx.kept[0] if ctx.kept else factor

        def unscaled(gradient: Tensor, relaid: bool) -> Tensor:
            if relaid:
                gradient = gradient.to(torch.float32, memory_format=torch.contiguous_format)
            # An overflow becomes NaN, which clipping by value cannot hide from the step.
            return _with_gradient_of(gradient, (gradient / factor).nan_to_num(math.nan, math.nan, math.nan))

        pairs = zip(gradients, ctx.relaid, strict=True)
        return (
            None,
            None,
            *(None if gradient is None else unscaled(gradient, relaid) for gradient, relaid in pairs),
        )
