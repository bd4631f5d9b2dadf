"""Choose the kernel for each conv and linear: fused and prepacked on oneDNN where it can be, else stock."""

import math
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch.fx import Node

from bf16lab import _onednn
from bf16lab.transforms.graph import ops
from bf16lab.transforms.graph.emitter import Constant, Emitter, Operand, Value
from bf16lab.transforms.graph.nodes import calls, leave
from bf16lab.transforms.layout import channels_last_format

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

    def withdraw(self, reason: str, *names: str) -> None:
        """Take back what the passes promised and the kernel will not do."""
        if any(map(self.has, names)):
            self.node.meta["fired"] = [name for name in self.node.meta["fired"] if name not in names]
            leave(self.node, reason)


def lower_layer(emit: Emitter, layer: Layer) -> Value:
    x = layer.x.result
    reason = _onednn.why_unavailable(x.device, x.dtype)
    if layer.is_conv and x.ndim == 3:
        reason = reason or "1-D convs use the stock kernel"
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
    if not isinstance(layer.weight, Constant):
        layer.withdraw('casting="autocast" converts the weight on each call', "prepack_weights")

    residual = layer.residual if any(map(layer.has, adds)) else None
    activation = layer.activation if any(map(layer.has, activates)) else None
    sources = [emit.resolve(source) for source in (layer.x, residual) if source is not None]
    if activation and activation[0] in _HIDE_NAN:
        for source in (source for source in sources if not source.finite):
            emit.call(ops.require_finite, source).node.meta["title"] = "NaN check"
            source.finite = True
    result = (_conv if layer.is_conv else _linear)(emit, layer, residual, activation or ops.NO_ACTIVATION)
    epilogue = ["add"] * (residual is not None) + ([activation[0]] if activation else [])
    result.node.meta["title"] = "+".join(["conv" if layer.is_conv else "linear", *epilogue])
    if layer.is_conv and not layer.has("channels_last"):
        result = emit.call("contiguous", result)
    result.finite = all(source.finite for source in sources)
    layer.residual = None if residual is not None else layer.residual
    layer.activation = None if activation else layer.activation
    return _unfused(emit, result, layer)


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
        weight = weight.then("packed", lambda dense: _onednn.operator("pack_linear")(dense, rows))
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
        weight = weight.then(("packed", repr(geometry)), lambda dense: pack(dense, *geometry, size))
    name, scalars, algorithm = activation
    if residual is None:
        return emit.call(
            _onednn.operator("conv"), layer.x, weight, bias, *geometry, name, list(scalars), algorithm
        )
    rest: Any = weight, bias, *geometry, "add", 1.0, None if name == "none" else name, [], None
    if layer.has("channels_last") and _may_overwrite_residual(layer.node):
        return emit.call(_onednn.operator("conv_add_"), residual, layer.x, *rest)
    return emit.call(_onednn.operator("conv_add"), layer.x, residual, *rest)


def _may_overwrite_residual(node: Node) -> bool:
    """Only a conv's own fresh result, which nothing reads later and of which no view exists."""
    residual = node.kwargs["residual"]
    if not calls(residual, ops.conv) or residual is node.args[0] or residual.meta.get("constant"):
        return False
    return all(user is node or (calls(user, ops.conv) and user < node) for user in residual.users)
