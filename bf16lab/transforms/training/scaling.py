"""Gradient scaling for FP16, which nothing outside a matmul or conv can see.

Each such product returns FP32. Its backward multiplies the gradient by a power of two before rounding it to
FP16, and divides its own results by the same. So every gradient between two operators is the true one.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from bf16lab.core import _torch, trees
from bf16lab.transforms.eager.converted_weights import READERS
from bf16lab.transforms.eager.operators import OperatorMode, call_script
from bf16lab.transforms.eager.promotion import call_in_fp32, tensors_in
from bf16lab.transforms.training.weights import Weight, as_operands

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
_WITH_DROPOUT = {
    *(F.multi_head_attention_forward, F.scaled_dot_product_attention),
    *(torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu),
}
#: What rounds every operand to FP16 first.
_ROUNDING = {*READERS, F.scaled_dot_product_attention} - {F.multi_head_attention_forward}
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
        if scripted or (not compiling and _torch.under_function_transform()):
            return call_in_fp32(func, args, kwargs)  # Their gradients cannot be scaled.
        sources = [tensor for tensor in tensors_in(args, kwargs) if tensor.requires_grad]
        scalable = all(t.layout == torch.strided and not t.is_nested and not t.is_complex() for t in sources)
        if not (sources and scalable and torch.is_grad_enabled()):
            return _torch.traceable_map(_widened, super().run(func, args, kwargs))
        return self._run_scaled(func, args, kwargs, sources)

    def _run_scaled(self, func: Any, args: Any, kwargs: dict[str, Any], sources: list[Tensor]) -> Any:
        sources = [t for i, t in enumerate(sources) if not any(t is earlier for earlier in sources[:i])]
        tensors = tensors_in(args, kwargs)
        # What such a product adds may be a mask, with infinities.
        norm = self.scale.scale / _magnitude(tensors[1:3] if func in _ADDING else tensors[:2])
        values = as_operands(func, args, sources)
        if func in _ROUNDING:  # As autocast would, so that the product and `_Scale` save the same memory.
            values = [value.half() if value.dtype == torch.float32 else value for value in values]
        wide = None
        if not torch.compiler.is_dynamo_compiling():  # A compiled graph has no second derivative.
            wide = _WideProduct(func, (args, kwargs), sources)
        link, *both = _Unscale.apply(values, *sources)  # type: ignore[no-untyped-call]
        operands, bypasses = both[: len(sources)], both[len(sources) :]
        args, kwargs = _replaced((args, kwargs), sources, operands)
        output = super().run(func, args, kwargs)
        results = _differentiable(output)
        scaled = _Scale.apply(wide, values, norm, link, *bypasses, *results)  # type: ignore[no-untyped-call]
        return _replaced(output, results, scaled)


def _differentiable(output: Any) -> list[Tensor]:
    return [tensor for tensor in tensors_in([output], {}) if tensor.requires_grad]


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


def _replaced(value: Any, old: list[Any], new: list[Any]) -> Any:
    if type(value) in (list, tuple):
        return type(value)([_replaced(part, old, new) for part in value])
    if type(value) is dict:
        return {name: _replaced(part, old, new) for name, part in value.items()}
    for before, after in zip(old, new, strict=True):
        if value is before:
            return after
    return value


class _WideProduct:
    """A product run again in FP32, for a backward with `create_graph`. No one factor suits two backwards."""

    def __init__(self, func: Any, call: trees.Call, sources: list[Tensor]) -> None:
        self.func, self.device, self.blanks = func, sources[0].device, [object() for _ in sources]
        self.call = _replaced(call, sources, self.blanks)
        self.random_state = None
        if func in _WITH_DROPOUT:
            self.random_state = self._generator().get_state()

    def _generator(self) -> torch.Generator:
        if self.device.type == "cpu":
            return torch.default_generator
        return torch.get_device_module(self.device).default_generators[self.device.index]  # type: ignore[no-any-return]

    def gradients(self, operands: list[Tensor], gradients: Sequence[Tensor]) -> tuple[Tensor | None, ...]:
        """The gradients of FP32 `operands`, given those of the results."""
        generator = self._generator()
        now = generator.get_state()
        try:
            if self.random_state is not None:
                generator.set_state(self.random_state)
            output = call_in_fp32(self.func, *_replaced(self.call, self.blanks, operands))
            if self.device.type != "cpu" and self.random_state is not None:
                _require_same_masks(generator.get_state(), self.random_state)
        finally:
            generator.set_state(now)
        results = _differentiable(output)
        return torch.autograd.grad(results, operands, gradients, create_graph=True, allow_unused=True)


def _require_same_masks(after: Tensor, before: Tensor) -> None:
    if not torch.equal(after, before):
        raise RuntimeError(
            "Under FP16, create_graph cannot pass attention or an RNN with dropout on this device, "
            "whose masks depend on the dtype. Name that module in keep_fp32."
        )


class _Scale(torch.autograd.Function):
    """After a product: its results in FP32. The factor goes to `_Unscale` as the gradient of `link`.

    `tensors` are the bypasses from `_Unscale`, one for each of `values`, and then the results.
    """

    @staticmethod
    def forward(
        ctx: Any,
        wide: _WideProduct | None,
        values: list[Tensor],
        norm: Tensor,
        link: Tensor,
        *tensors: Tensor,
    ) -> Any:
        ctx.wide, ctx.norm, ctx.count = wide, norm, len(values)
        if wide is not None:
            ctx.save_for_backward(*values, *tensors[: ctx.count])
        return tuple(
            r.to(torch.promote_types(r.dtype, torch.float32), copy=True) for r in tensors[ctx.count :]
        )

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Any:
        if ctx.wide is not None and torch.is_grad_enabled():
            saved = ctx.saved_tensors
            operands = [
                v.to(b.dtype) + b for v, b in zip(saved[: ctx.count], saved[ctx.count :], strict=True)
            ]
            return None, None, None, None, *ctx.wide.gradients(operands, gradients), *[None] * len(gradients)
        norm: Any = sum(torch.linalg.vector_norm(gradient) for gradient in gradients)
        factor = torch.exp2(torch.log2(ctx.norm / norm).floor().clamp(max=80)).float()
        return None, None, None, factor, *[None] * ctx.count, *(gradient * factor for gradient in gradients)


class _Unscale(torch.autograd.Function):
    """Before a product: the link, the `values` that it reads in place of `sources`, and a bypass for each.

    A bypass is a zero that takes no memory. Its gradient reaches the source unscaled, and in FP32.
    """

    @staticmethod
    def forward(ctx: Any, values: list[Tensor], *sources: Tensor) -> Any:
        ctx.are_weights = [type(source) is Weight for source in sources]
        if not torch.compiler.is_dynamo_compiling():
            ctx.set_materialize_grads(False)
        link = values[0].new_zeros((), dtype=torch.float32)
        dtypes = [torch.promote_types(value.dtype, torch.float32) for value in values]
        bypasses = [
            v.new_zeros((), dtype=dtype).expand(v.shape) for v, dtype in zip(values, dtypes, strict=True)
        ]
        return link, *(value.detach() for value in values), *bypasses

    @staticmethod
    def backward(ctx: Any, factor: Tensor | None, *gradients: Tensor | None) -> Any:
        count, totals = len(ctx.are_weights), []
        for is_weight, scaled, total in zip(
            ctx.are_weights, gradients[:count], gradients[count:], strict=True
        ):
            if scaled is not None and factor is not None:
                # An overflow becomes NaN, which clipping by value cannot hide from the step.
                wide = scaled.to(torch.promote_types(scaled.dtype, torch.float32))
                unscaled = (wide / factor).nan_to_num(math.nan, math.nan, math.nan)
                total = unscaled if total is None else total + unscaled
            totals.append(total.contiguous() if is_weight and total is not None else total)
        return None, *totals
