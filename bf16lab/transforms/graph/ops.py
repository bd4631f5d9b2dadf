"""The operators that passes rewrite into, each defined by plain PyTorch code.

The proof runs these definitions. Lowering then gives `conv` and `linear` fused kernels where it can.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

#: An activation, as oneDNN takes it: name, scalars, algorithm.
Activation = tuple[str, Sequence[float], str]
NO_ACTIVATION: Activation = ("none", (), "")

_ACTIVATIONS: dict[str, Any] = {
    "relu": torch.relu,
    "sigmoid": torch.sigmoid,
    "tanh": torch.tanh,
    "swish": F.silu,
    "hardswish": F.hardswish,
    "hardsigmoid": F.hardsigmoid,
    "hardtanh": F.hardtanh,
    "leaky_relu": F.leaky_relu,
}


def activate(x: Tensor, activation: Activation) -> Tensor:
    name, scalars, algorithm = activation
    return F.gelu(x, approximate=algorithm) if name == "gelu" else _ACTIVATIONS[name](x, *scalars)


def _finish(y: Tensor, residual: Tensor | None, activation: Activation | None) -> Tensor:
    y = y if residual is None else y + residual
    return y if activation is None else activate(y, activation)


def conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    groups: int,
    *,
    residual: Tensor | None = None,
    activation: Activation | None = None,
) -> Tensor:
    """activation(conv(x) + residual), for a batched input with 1, 2 or 3 spatial dimensions."""
    y = torch.convolution(x, weight, bias, stride, padding, dilation, False, [0] * len(stride), groups)
    return _finish(y, residual, activation)


def linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    *,
    residual: Tensor | None = None,
    activation: Activation | None = None,
) -> Tensor:
    """activation(linear(x) + residual)."""
    return _finish(F.linear(x, weight, bias), residual, activation)


def _norm_scale(gamma: Tensor | None, variance: Tensor, eps: float) -> Tensor:
    return torch.rsqrt(variance + eps) * (1 if gamma is None else gamma)


def folded_weight(
    weight: Tensor, gamma: Tensor | None, variance: Tensor, eps: float, transposed_groups: int
) -> Tensor:
    """A weight scaled by the batch norm after it. A transposed conv's is laid out (in, out / groups, ...)."""
    scale = _norm_scale(gamma, variance, eps)
    if not transposed_groups:
        return weight * scale.view(-1, *[1] * (weight.ndim - 1))
    scale = scale.view(transposed_groups, 1, -1, *[1] * (weight.ndim - 2))
    return (weight.unflatten(0, (transposed_groups, -1)) * scale).flatten(0, 1)  # type: ignore[no-any-return]


def folded_bias(
    bias: Tensor | None, gamma: Tensor | None, beta: Tensor | None, mean: Tensor, variance: Tensor, eps: float
) -> Tensor:
    centred = -mean if bias is None else bias - mean
    return centred * _norm_scale(gamma, variance, eps) + (0 if beta is None else beta)


class NonFiniteError(ArithmeticError):
    """A tensor with NaN or inf was about to enter a kernel that would hide it."""


def require_finite(x: Tensor) -> None:
    """oneDNN's fused ReLU turns NaN into 0, where PyTorch's passes it on. Such a call must run eagerly."""
    total = x.sum().item()
    if total - total != 0:
        raise NonFiniteError("a tensor holds NaN or inf")
