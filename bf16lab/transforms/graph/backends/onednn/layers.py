"""Choose the kernel for each conv and linear: fused and prepacked on oneDNN where it can be, else stock."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import cache
from typing import Any

import torch
from torch.fx import Node

from bf16lab.core import _onednn
from bf16lab.transforms.eager.plan import Plan
from bf16lab.transforms.graph import ops
from bf16lab.transforms.graph.backends.onednn import autotune
from bf16lab.transforms.graph.lowering.emitter import Constant, Emitter, Operand, Value
from bf16lab.transforms.graph.lowering.layers import Layer, lay_out, lower_stock, with_epilogue
from bf16lab.transforms.graph.nodes import calls, info, is_constant, operands, traced
from bf16lab.transforms.modules.sharing import disposable
from bf16lab.transforms.report import Shortfall

#: Activations whose fused form can turn NaN into a number.
_HIDE_NAN = ("relu", "hardtanh", "hardsigmoid", "sigmoid", "tanh")
_NEED_ONEDNN = ("conv_add", "conv_activation", "linear_add", "linear_activation", "prepack_weights")


def _pairs_well(node: Node) -> bool:
    """Whether two narrow groups of a conv might run more quickly as one, with zeros between them."""
    return calls(node, ops.conv) and operands(node)[6] % 2 == 0 and traced(node.args[1]).shape[1] in (4, 12)


def may_hide_nan(node: Node) -> bool:
    """Whether a conv or linear may get a kernel that is right for finite values only."""
    activation: Any = node.kwargs.get("activation") or ops.NO_ACTIVATION
    return activation[0] in _HIDE_NAN or _pairs_well(node)


def lower_layer(emit: Emitter, layer: Layer, plan: Plan) -> Value:
    """Write the steps of a conv or linear, with all that its kernel can fuse."""
    kind = "conv" if layer.is_conv else "linear"
    if layer.residual is not None:
        layer.choices.add(f"{kind}_add")
    if layer.activation is not None:
        layer.choices.add(f"{kind}_activation")
    if is_constant(layer.node.args[1]):
        wanted = ["prepack_weights", "pair_groups"] if _pairs_well(layer.node) else ["prepack_weights"]
        layer.choices.update(filter(plan.runs, wanted))
    x = layer.x.result
    missing = _onednn.why_unavailable(x.device, x.dtype)
    reason: str | None = missing and Shortfall(
        missing, note=f"Convs and linears are not fused, as {missing}."
    )
    packed_channels_last = layer.has("channels_last") and _packs(layer)
    if layer.is_conv and x.ndim == 3 and not (reason or packed_channels_last):
        reason = "a 1-D conv is fused only with channels_last and a prepacked weight"
    if reason or x.dtype != torch.bfloat16 or not packed_channels_last:
        layer.choices.discard("pair_groups")
    if reason:
        layer.withdraw(reason, *_NEED_ONEDNN)
        return lower_stock(emit, layer)
    if layer.is_conv and x.ndim == 3:
        return _viewed(emit, "squeeze", _fused(emit, _with_height(emit, layer)))
    return _fused(emit, layer)


def _fused(emit: Emitter, layer: Layer) -> Value:
    x = layer.x.result
    info(layer.node).fused = True
    if layer.has("channels_last") and not _packs(layer):
        lay_out(emit, layer)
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

    residual = layer.residual if layer.has(*adds) else None
    activation = layer.activation if layer.has(*activates) else None
    sources = [emit.resolve(source) for source in (layer.x, residual) if source is not None]
    if layer.has("pair_groups"):
        _try_pairs(layer)
    # In paired groups, a NaN in one would reach the other.
    if layer.has("pair_groups") or (activation and activation[0] in _HIDE_NAN):
        for source in (source for source in sources if not source.finite):
            emit.call(ops.require_finite, source, title="NaN check")
            source.finite = True
    result = (_conv if layer.is_conv else _linear)(emit, layer, residual, activation or ops.NO_ACTIVATION)
    title = ["conv" if layer.is_conv else "linear"]
    if residual is not None:
        title.append("add")
    if activation:
        title.append(activation[0])
    emit.program.steps[-1].title = "+".join(title)
    if layer.is_conv and not layer.has("channels_last"):
        result = emit.call("contiguous", result)
    result.finite = finite_weights and all(source.finite for source in sources)
    layer.residual = None if residual is not None else layer.residual
    layer.activation = None if activation else layer.activation
    return with_epilogue(emit, result, layer)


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


def _dense(operand: Operand | None) -> Operand | None:
    return operand.then("contiguous", torch.Tensor.contiguous) if isinstance(operand, Constant) else operand


def _linear(emit: Emitter, layer: Layer, residual: Operand | None, activation: ops.Activation) -> Value:
    weight, bias = _dense(layer.weight), _dense(layer.bias)
    if isinstance(weight, Constant) and _packs(layer):
        rows = math.prod(layer.x.result.shape[:-1])
        weight = weight.then("packed", lambda dense: _onednn.operator("pack_linear")(disposable(dense), rows))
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
            ("packed", repr(geometry)), lambda dense: pack(disposable(dense), *geometry, size)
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
        layer.choices.discard("pair_groups")


def _may_overwrite_residual(node: Node) -> bool:
    """Only a conv's own fresh result, which nothing reads later and of which no view exists."""
    residual = node.kwargs["residual"]
    if not calls(residual, ops.conv) or residual is node.args[0] or is_constant(residual):
        return False
    return all(user is node or (calls(user, ops.conv) and user < node) for user in residual.users)
