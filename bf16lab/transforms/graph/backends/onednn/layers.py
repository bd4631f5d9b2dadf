"""Choose the kernel for each conv and linear: fused and prepacked on oneDNN where it can be, else stock."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch.fx import Node

from bf16lab.core import _onednn
from bf16lab.transforms.eager.layout import channels_last_format
from bf16lab.transforms.graph import ops
from bf16lab.transforms.graph.backends.onednn import autotune
from bf16lab.transforms.graph.lowering.emitter import Constant, Emitter, Operand, Value
from bf16lab.transforms.graph.nodes import calls, leave, traced
from bf16lab.transforms.modules.sharing import lazy_copy

#: Activations whose fused form can turn NaN into a number.
_HIDE_NAN = ("relu", "hardtanh", "hardsigmoid", "sigmoid", "tanh")
_NEED_ONEDNN = ("conv_add", "conv_activation", "linear_add", "linear_activation", "prepack_weights")


@dataclass
class Layer:
    """A conv or linear whose input, weight and bias are already in the dtype that it computes in."""

    node: Node
    x: Value
    weight: Operand
    bias: Operand | None
    geometry: tuple[Any, ...]
    residual: Operand | None
    activation: ops.Activation | None

    @property
    def is_conv(self) -> bool:
        return self.node.target is ops.conv

    def has(self, name: str) -> bool:
        return name in self.node.meta.get("fired", [])

    def drop(self, *names: str) -> None:
        self.node.meta["fired"] = [name for name in self.node.meta.get("fired", []) if name not in names]

    def withdraw(self, reason: str, *names: str) -> None:
        """Take back what the passes promised and the kernel will not do."""
        if any(map(self.has, names)):
            self.drop(*names)
            leave(self.node, reason)


def may_hide_nan(node: Node) -> bool:
    """Whether a conv or linear may get a kernel that is right for finite values only."""
    activation: Any = node.kwargs.get("activation") or ops.NO_ACTIVATION
    return activation[0] in _HIDE_NAN or "pair_groups" in node.meta.get("fired", [])


def lower_layer(emit: Emitter, layer: Layer) -> Value:
    x = layer.x.result
    reason = _onednn.why_unavailable(x.device, x.dtype)
    if layer.is_conv and x.ndim == 3:
        if not reason and layer.has("channels_last") and _packs(layer):
            return _viewed(emit, "squeeze", lower_layer(emit, _with_height(emit, layer)))
        layer.drop("channels_last")
        reason = reason or "a 1-D conv is fused only with channels_last and a prepacked weight"
    if reason or x.dtype != torch.bfloat16 or not (layer.has("channels_last") and _packs(layer)):
        layer.drop("pair_groups")
    if layer.has("channels_last") and isinstance(layer.weight, Constant):
        layout = channels_last_format(x)
        if reason or not layer.has("prepack_weights"):
            layer.weight = layer.weight.then(layout, lambda weight: weight.to(memory_format=layout))
    elif layer.has("channels_last"):
        layer.x = emit.call("contiguous", layer.x, memory_format=channels_last_format(x))
    if reason:
        layer.withdraw(reason, *_NEED_ONEDNN)
        return _unfused(emit, _stock(emit, layer), layer)

    adds, activates = ("conv_add", "linear_add"), ("conv_activation", "linear_activation")
    if layer.residual is not None and layer.residual.dtype != x.dtype:
        layer.withdraw('the residual stream stays in FP32 unless casting="full"', *adds, *activates)
    elif layer.residual is not None and layer.is_conv and not (layer.has("channels_last") or _packs(layer)):
        layer.withdraw("a fused add needs channels_last or a prepacked weight", *adds, *activates)
    if layer.activation and layer.activation[0] in _HIDE_NAN and x.dtype == torch.float16:
        layer.withdraw("a fused activation would hide an FP16 overflow", *activates)
    finite_weights = all(emit.is_finite(part) for part in (layer.weight, layer.bias) if part is not None)
    if layer.activation and layer.activation[0] in _HIDE_NAN and not finite_weights:
        layer.withdraw("a fused activation would hide the NaN or inf in its weights", *activates)
    if not isinstance(layer.weight, Constant):
        layer.withdraw('casting="autocast" converts the weight on each call', "prepack_weights")

    residual = layer.residual if any(map(layer.has, adds)) else None
    activation = layer.activation if any(map(layer.has, activates)) else None
    sources = [emit.resolve(source) for source in (layer.x, residual) if source is not None]
    if layer.has("pair_groups"):
        _try_pairs(layer)
    # In paired groups, a NaN in one would reach the other.
    if layer.has("pair_groups") or (activation and activation[0] in _HIDE_NAN):
        for source in (source for source in sources if not source.finite):
            emit.call(ops.require_finite, source).node.meta["title"] = "NaN check"
            source.finite = True
    result = (_conv if layer.is_conv else _linear)(emit, layer, residual, activation or ops.NO_ACTIVATION)
    epilogue = ["add"] * (residual is not None) + ([activation[0]] if activation else [])
    result.node.meta["title"] = "+".join(["conv" if layer.is_conv else "linear", *epilogue])
    if layer.is_conv and not layer.has("channels_last"):
        result = emit.call("contiguous", result)
    result.finite = finite_weights and all(source.finite for source in sources)
    layer.residual = None if residual is not None else layer.residual
    layer.activation = None if activation else layer.activation
    return _unfused(emit, result, layer)


def _viewed(emit: Emitter, method: str, value: Value) -> Value:
    view = emit.call(method, value, 2)
    view.finite = value.finite
    return view


def _with_height(emit: Emitter, layer: Layer) -> Layer:
    """A 1-D conv as a 2-D one of height 1, for which oneDNN has fused kernels."""

    def lifted(operand: Any) -> Any:
        if isinstance(operand, Constant):
            return operand.then("height", lambda tensor: tensor.unsqueeze(2))
        return _viewed(emit, "unsqueeze", operand)

    stride, padding, dilation, groups = layer.geometry
    return replace(
        layer,
        x=lifted(layer.x),
        weight=lifted(layer.weight),
        residual=layer.residual and lifted(layer.residual),
        geometry=([1, *stride], [0, *padding], [1, *dilation], groups),
    )


def _packs(layer: Layer) -> bool:
    return layer.has("prepack_weights") and isinstance(layer.weight, Constant)


def _stock(emit: Emitter, layer: Layer) -> Value:
    function = (F.conv1d, F.conv2d, F.conv3d)[layer.x.result.ndim - 3] if layer.is_conv else F.linear
    weight = layer.weight
    if not layer.is_conv and isinstance(weight, Constant):
        weight = weight.then("contiguous", torch.Tensor.contiguous)
    result = emit.call(function, layer.x, weight, layer.bias, *layer.geometry)
    result.node.meta["title"] = function.__name__
    return result


def _unfused(emit: Emitter, result: Value, layer: Layer) -> Value:
    if layer.residual is not None:
        # `y += residual` keeps y's dtype, and `y + residual` takes the wider one.
        in_place = layer.node.meta["adds_in_place"] or layer.residual.dtype == result.dtype
        result = emit.call("add_" if in_place else "add", result, layer.residual)
    return emit.call(ops.activate, result, layer.activation) if layer.activation else result


def _dense(operand: Operand | None) -> Operand | None:
    return operand.then("contiguous", torch.Tensor.contiguous) if isinstance(operand, Constant) else operand


def _linear(emit: Emitter, layer: Layer, residual: Operand | None, activation: ops.Activation) -> Value:
    weight, bias = _dense(layer.weight), _dense(layer.bias)
    if isinstance(weight, Constant) and _packs(layer):
        rows = math.prod(layer.x.result.shape[:-1])
        weight = weight.then("packed", lambda dense: _onednn.operator("pack_linear")(lazy_copy(dense), rows))
    if residual is not None:
        return emit.call(_onednn.operator("linear_add"), layer.x, residual, weight, bias, "add")
    name, scalars, algorithm = activation
    return emit.call(_onednn.operator("linear"), layer.x, weight, bias, name, list(scalars), algorithm)


def _conv(emit: Emitter, layer: Layer, residual: Operand | None, activation: ops.Activation) -> Value:
    stride, padding, dilation, groups = layer.geometry
    geometry = padding, stride, dilation, groups
    weight, bias = layer.weight, _dense(layer.bias)
    if isinstance(weight, Constant) and _packs(layer):
        pack, size = _onednn.operator("pack_conv"), list(layer.x.result.shape)
        weight = weight.then(
            ("packed", repr(geometry)), lambda dense: pack(lazy_copy(dense), *geometry, size)
        )
    name, scalars, algorithm = activation
    if residual is None:
        return emit.call(
            _onednn.operator("conv"), layer.x, weight, bias, *geometry, name, list(scalars), algorithm
        )
    rest: Any = weight, bias, *geometry, "add", 1.0, None if name == "none" else name, [], None
    if layer.has("channels_last") and _may_overwrite_residual(layer.node):
        return emit.call(_onednn.operator("conv_add_"), residual, layer.x, *rest)
    return emit.call(_onednn.operator("conv_add"), layer.x, residual, *rest)


def _paired(weight: torch.Tensor, groups: int) -> torch.Tensor:
    """The weight of the same conv with half the groups: each pair of them, on a diagonal."""
    first, second = weight.unflatten(0, (groups // 2, 2, -1)).unbind(1)
    zeros = torch.zeros_like(first)
    return torch.cat([torch.cat([first, zeros], 2), torch.cat([zeros, second], 2)], 1).flatten(0, 1)


def _try_pairs(layer: Layer) -> None:
    """oneDNN's BF16 kernels for groups of 4 or 12 channels take up to seven times as long as for twice that."""
    assert isinstance(layer.weight, Constant)
    x, (stride, padding, dilation, groups) = layer.x.result, layer.geometry
    rival = layer.weight.then(("paired", groups), lambda weight: _paired(weight, groups))

    def kernel(weight: Constant, count: int) -> Callable[[], object]:
        geometry = padding, stride, dilation, count
        packed = cache(lambda: _onednn.operator("pack_conv")(weight.compute(), *geometry, list(x.shape)))
        return lambda: _onednn.operator("conv")(x, packed(), None, *geometry, "none", [], "")

    key = x.shape, traced(layer.node.args[1]).shape, repr(layer.geometry)
    if autotune.clearly_quicker(key, kernel(layer.weight, groups), kernel(rival, groups // 2)):
        layer.weight, layer.geometry = rival, (stride, padding, dilation, groups // 2)
    else:
        layer.drop("pair_groups")


def _may_overwrite_residual(node: Node) -> bool:
    """Only a conv's own fresh result, which nothing reads later and of which no view exists."""
    residual = node.kwargs["residual"]
    if not calls(residual, ops.conv) or residual is node.args[0] or residual.meta.get("constant"):
        return False
    return all(user is node or (calls(user, ops.conv) and user < node) for user in residual.users)
