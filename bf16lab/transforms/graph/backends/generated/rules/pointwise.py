"""Pointwise operators, each as a term over the table of formulas."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from bf16lab.kernels.terms import Operand, Term, apply, as_term
from bf16lab.kernels.views import View, memory_order
from bf16lab.transforms.graph import nodes
from bf16lab.transforms.graph.backends.generated.builder import FLOATS, Builder
from bf16lab.transforms.graph.backends.generated.errors import require
from bf16lab.transforms.graph.nodes import aten, traced
from bf16lab.transforms.graph.passes.heads import rotated

_POWERS: dict[Any, Callable[[Term], Term]] = {
    1: lambda x: x,
    2: lambda x: x * x,
    3: lambda x: x * x * x,
    0.5: partial(apply, "sqrt"),
    -0.5: partial(apply, "rsqrt"),
    -1: partial(apply, "reciprocal"),
    -2: lambda x: apply("reciprocal", x * x),
}


def _scaled(term: Term, factor: Term) -> Term:
    return term if factor == as_term(1) else term * factor


def _clamp(x: Term, lowest: Operand | None = None, highest: Operand | None = None) -> Term:
    x = x if lowest is None else apply("maximum", x, lowest)
    return x if highest is None else apply("minimum", x, highest)


def _leaky_relu(x: Term, slope: Operand) -> Term:
    return apply("where", apply("gt", x, 0), x, x * slope)


def _gelu(x: Term, approximate: str) -> Term:
    return apply("gelu_tanh" if approximate == "tanh" else "gelu", x)


def _elu(x: Term, alpha: Term, scale: Term, input_scale: Term) -> Term:
    return _scaled(
        apply("where", apply("gt", x, 0), x, apply("expm1", _scaled(x, input_scale)) * alpha), scale
    )


def _softplus(x: Term, beta: Term, threshold: Term) -> Term:
    return apply("where", apply("gt", x * beta, threshold), x, apply("log1p", apply("exp", x * beta)) / beta)


def _power(x: Term, exponent: Term) -> Term:
    require(exponent.operation == "number" and exponent.number in _POWERS)
    return _POWERS[exponent.number](x)


def _divide(left: Term, right: Term, rounding: str | None = None) -> Term:
    require(rounding is None)
    return left / right


_SAME_NAME = (
    "mul maximum minimum neg abs floor sqrt rsqrt reciprocal exp expm1 log log1p tanh erf sigmoid relu silu "
    "mish hardsigmoid hardswish"
)
#: These take terms in place of their tensors and numbers.
ARITHMETIC: dict[Any, Callable[..., Term]] = {
    **{getattr(aten, name): partial(apply, name) for name in _SAME_NAME.split()},
    aten.add: lambda left, right, alpha: left + _scaled(right, alpha),
    aten.sub: lambda left, right, alpha: left - _scaled(right, alpha),
    aten.rsub: lambda left, right, alpha: right - _scaled(left, alpha),
    aten.div: _divide,
    aten.addcmul: lambda x, left, right, factor: x + _scaled(left * right, factor),
    aten.pow.Tensor_Scalar: _power,
    aten.square: _POWERS[2],
    aten.clamp: _clamp,
    aten.clamp_min: _clamp,
    aten.clamp_max: lambda x, highest: _clamp(x, None, highest),
    aten.hardtanh: _clamp,
    aten.relu6: lambda x: _clamp(x, 0, 6),
    aten.leaky_relu: _leaky_relu,
    aten.gelu: _gelu,
    aten.elu: _elu,
    aten.softplus: _softplus,
    aten.masked_fill: lambda x, mask, value: apply("where", mask, value, x),
    **dict.fromkeys(
        (aten.where.self, aten.where.ScalarSelf, aten.where.ScalarOther, aten.where.Scalar),
        partial(apply, "where"),
    ),
}
_LOGIC: dict[Any, Callable[..., Term]] = {
    **{getattr(aten, name): partial(apply, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")},
    **dict.fromkeys((aten.logical_not, aten.bitwise_not), lambda x: apply("eq", x, 0)),
    **dict.fromkeys((aten.bitwise_and, aten.__and__), partial(apply, "mul")),
    **dict.fromkeys((aten.bitwise_or, aten.__or__), partial(apply, "maximum")),
}


def _traced_dtype(builder: Builder) -> torch.dtype | None:
    return getattr(traced(builder.node), "dtype", None)


def _term(builder: Builder, formula: Callable[..., Term], arguments: Sequence[Any]) -> Term:
    return formula(
        *(given if given is None or isinstance(given, str) else builder.term(given) for given in arguments)
    )


def _arithmetic(formula: Callable[..., Term], builder: Builder, *arguments: Any) -> View:
    require(_traced_dtype(builder) == torch.float32)
    return builder.pointwise(_term(builder, formula, arguments))


def _logic(formula: Callable[..., Term], builder: Builder, *arguments: Any) -> View:
    require(_traced_dtype(builder) == torch.bool)
    term = _term(builder, formula, arguments)
    # As FP32 numbers, two different integers could be equal.
    require(all(part.view.dtype in (*FLOATS, "bool") for part in term.walk() if part.view))
    return builder.pointwise(term, "bool")


def _convert(builder: Builder, x: Any, *_: Any) -> View:
    """A model's own `.float()` keeps what follows it in FP32."""
    require(not nodes.arguments(builder.node).get("copy"))
    source, dtype = builder.view(x), _traced_dtype(builder)
    require(dtype in (torch.float32, torch.bool) and traced(builder.node).device.type == "cpu")
    if dtype == torch.bool:
        return source if source.dtype == "bool" else builder.pointwise(apply("ne", source, 0), "bool")
    if source.dtype == "fp32" or (source.dtype == "bf16" and builder.rounded):
        return source
    return builder.pointwise(as_term(source), "bf16" if builder.rounded else "fp32")


def _batch_norm(builder: Builder, x: Any, *arguments: Any) -> View:
    *statistics, training, _momentum, eps, _cudnn = arguments
    require(not training)
    source = builder.floats(x)
    gamma, beta, mean, variance = (given and per_channel(builder, given, source.rank) for given in statistics)
    normalized = (as_term(source) - mean) * apply("rsqrt", as_term(variance) + eps)
    return builder.pointwise(affine(normalized, gamma, beta), builder.result_dtype([source]))


def per_channel(builder: Builder, argument: Any, rank: int) -> View:
    """A vector, as it is broadcast along dimension 1 of a tensor of `rank` dimensions."""
    vector = builder.floats(argument)
    return builder.reshape(vector, [*vector.shape, *[1] * (rank - 2)])


def affine(x: Term, gamma: View | None, beta: View | None) -> Term:
    x = x if gamma is None else x * gamma
    return x if beta is None else x + beta


def _rotated(builder: Builder, x: Any, cos: Any, signed_sin: Any) -> View:
    """Each half of a row is a kernel that also reads the other half."""
    shape = builder.traced_shape()
    sources = [builder.floats(argument).expanded(shape) for argument in (x, cos, signed_sin)]
    result = builder.allocate(builder.result_dtype(sources[:1]), shape, memory_order(sources[0].strides))
    half = shape[-1] // 2
    for own, other in ((0, half), (half, 0)):
        values, cosines, sines = (as_term(source.sliced(-1, own, half)) for source in sources)
        builder.assign(
            result.sliced(-1, own, half), values * cosines + sines * sources[0].sliced(-1, other, half)
        )
    return result


RULES: dict[Any, Callable[..., Any]] = {
    **{target: partial(_arithmetic, formula) for target, formula in ARITHMETIC.items()},
    **{target: partial(_logic, formula) for target, formula in _LOGIC.items()},
    aten.to: _convert,
    aten.type_as: _convert,
    aten.batch_norm: _batch_norm,
    rotated: _rotated,
}
