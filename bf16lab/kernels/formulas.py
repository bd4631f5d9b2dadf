"""The table of scalar formulas, written once for vectors of any width.

Each works in FP32 and treats NaN and inf as PyTorch does. A truth value is 0.0 or 1.0.
"""

import math
import operator
from collections.abc import Callable, Sequence

from bf16lab.kernels.ir import Value

#: Adding this leaves a float's nearest integer in its low bits.
_ROUNDER = 1.5 * 2**23
#: ln 2 in two parts, the first of which multiplies an exponent without rounding.
_LN2_HIGH, _LN2_LOW = 0.693359375, math.log(2) - 0.693359375
#: Abramowitz and Stegun's formula 7.1.26 for erfc, which errs by 1.5e-7 at most.
_ERFC_SCALE, _ERFC_SERIES = 0.3275911, (0, 0.254829592, -0.284496736, 1.421413741, -1.453152027, 1.061405429)
_EXP_SERIES = [1 / math.factorial(power) for power in range(7)]
_ERF_SERIES = [2 / math.sqrt(math.pi) * (-1) ** n / (math.factorial(n) * (2 * n + 1)) for n in range(6)]
_TANH_SERIES = (1, -1 / 3, 2 / 15, -17 / 315, 62 / 2835)


def _polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    """The coefficients start with the constant one."""
    total = x.like(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = total.intrinsic("fma", x, coefficient)
    return total


def _split_exp(x: Value) -> tuple[Value, Value]:
    """A fraction near 1 and an integer exponent, such that exp(x) = fraction * 2 ** exponent."""
    shifted = x.intrinsic("fma", math.log2(math.e), _ROUNDER)
    whole = shifted - _ROUNDER
    rest = whole.intrinsic("fma", -_LN2_LOW, whole.intrinsic("fma", -_LN2_HIGH, x))
    exponent = shifted.convert("bitcast", "i32") - x.like(_ROUNDER).convert("bitcast", "i32")
    return _polynomial(rest, _EXP_SERIES), exponent


def _power_of_two(exponent: Value) -> Value:
    return ((exponent + 127) << 23).convert("bitcast", "float")


def _exp(x: Value) -> Value:
    fraction, exponent = _split_exp(x.at_least(-105).at_most(89))
    # In two steps, the product can overflow to inf and underflow to zero.
    half = exponent >> 1
    return fraction * _power_of_two(half) * _power_of_two(exponent - half)


def decay(x: Value) -> Value:
    """exp(x) for x <= 0, more quickly. What would be a subnormal number is zero."""
    fraction, exponent = _split_exp(x.at_least(-87))
    return (x < -87).select(0, fraction * _power_of_two(exponent))


def _expm1(x: Value) -> Value:
    return (_abs(x) < 0.25).select(x * _polynomial(x, _EXP_SERIES[1:]), _exp(x) - 1)


def _log(x: Value) -> Value:
    subnormal = x < 2.0**-126
    bits = subnormal.select(x * 2.0**24, x).convert("bitcast", "i32")
    # The exponent is chosen so that the fraction lies between sqrt(1/2) and sqrt(2).
    exponent = (bits - x.like(math.sqrt(0.5)).convert("bitcast", "i32")) >> 23
    fraction = (bits - (exponent << 23)).convert("bitcast", "float")
    whole = subnormal.select(exponent - 24, exponent).convert("sitofp", "float")
    ratio = (fraction - 1) / (fraction + 1)
    series = ratio * _polynomial(ratio * ratio, [2 / odd for odd in (1, 3, 5, 7, 9)])
    special = x.equals(0).select(-math.inf, (x < 0).select(math.nan, x))
    return ((x > 0) & (x < math.inf)).select(whole.intrinsic("fma", math.log(2), series), special)


def _log1p(x: Value) -> Value:
    """The factor makes up for the rounding of 1 + x."""
    rounded = x + 1
    return (rounded.equals(1) | x.equals(math.inf)).select(x, _log(rounded) * (x / (rounded - 1)))


def _abs(x: Value) -> Value:
    return x.intrinsic("fabs")


def _sigmoid(x: Value) -> Value:
    small = decay(-_abs(x))
    return (x < 0).select(small, 1) / (small + 1)


def _tanh(x: Value) -> Value:
    small = decay(_abs(x) * -2)
    far = ((1 - small) / (1 + small)).intrinsic("copysign", x)
    return (_abs(x) < 0.25).select(x * _polynomial(x * x, _TANH_SERIES), far)


def _erfc_of_magnitude(x: Value) -> Value:
    return _polynomial(1 / _abs(x).intrinsic("fma", _ERFC_SCALE, 1), _ERFC_SERIES) * decay(-x * x)


def _erf(x: Value) -> Value:
    far = (1 - _erfc_of_magnitude(x)).intrinsic("copysign", x)
    return (_abs(x) < 0.5).select(x * _polynomial(x * x, _ERF_SERIES), far)


def _gelu(x: Value) -> Value:
    tail = _erfc_of_magnitude(x * math.sqrt(0.5)) * 0.5
    return x * (x < 0).select(tail, 1 - tail)


def _gelu_tanh(x: Value) -> Value:
    scale = 2 * math.sqrt(2 / math.pi)
    return x * _sigmoid(x * _polynomial(x * x, [scale, scale * 0.044715]))


def _hardsigmoid(x: Value) -> Value:
    return (x + 3).at_least(0).at_most(6) * (1 / 6)


def maximum(left: Value, right: Value) -> Value:
    """NaN if either is."""
    return right.differs(right).select(right, left.at_least(right))


def _minimum(left: Value, right: Value) -> Value:
    return right.differs(right).select(right, left.at_most(right))


def _truth(test: Callable[[Value, Value], Value]) -> Callable[[Value, Value], Value]:
    return lambda left, right: test(left, right).select(left.like(1), 0)


FORMULAS: dict[str, Callable[..., Value]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": operator.truediv,
    "maximum": maximum,
    "minimum": _minimum,
    "eq": _truth(Value.equals),
    "ne": _truth(Value.differs),
    "lt": _truth(operator.lt),
    "le": _truth(operator.le),
    "gt": _truth(operator.gt),
    "ge": _truth(operator.ge),
    "where": lambda condition, chosen, otherwise: condition.differs(0).select(chosen, otherwise),
    "neg": operator.neg,
    "abs": _abs,
    "floor": lambda x: x.intrinsic("floor"),
    "sqrt": lambda x: x.intrinsic("sqrt"),
    "rsqrt": lambda x: 1 / x.intrinsic("sqrt"),
    "reciprocal": lambda x: 1 / x,
    "exp": _exp,
    "decay": decay,
    "expm1": _expm1,
    "log": _log,
    "log1p": _log1p,
    "tanh": _tanh,
    "erf": _erf,
    "sigmoid": _sigmoid,
    "relu": lambda x: x.at_least(0),
    "silu": lambda x: x * _sigmoid(x),
    "gelu": _gelu,
    "gelu_tanh": _gelu_tanh,
    "mish": lambda x: x * _tanh(_log1p(_exp(x))),
    "hardsigmoid": _hardsigmoid,
    "hardswish": lambda x: x * _hardsigmoid(x),
}
