"""A conv or linear on its way to a kernel, and PyTorch's stock kernels for it."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch.fx import Node

from bf16lab.transforms.eager.layout import channels_last_format
from bf16lab.transforms.graph import ops
from bf16lab.transforms.graph.lowering.emitter import Constant, Emitter, Operand, Value
from bf16lab.transforms.graph.nodes import info, leave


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
    #: The passes that may apply to it. Lowering takes out those that do not, and logs the rest.
    choices: set[str]

    @property
    def is_conv(self) -> bool:
        return self.node.target is ops.conv

    def has(self, *names: str) -> bool:
        """Whether any of these passes still applies."""
        return not self.choices.isdisjoint(names)

    def withdraw(self, reason: str, *names: str) -> None:
        """Take out passes that the kernel cannot do, and say why if there were any."""
        if self.has(*names):
            self.choices.difference_update(names)
            leave(self.node, reason)


def lay_out(emit: Emitter, layer: Layer) -> None:
    """Make a conv give a channels-last result: through its weight if that is constant, else through its input."""
    layout = channels_last_format(layer.x.result)
    if isinstance(layer.weight, Constant):
        layer.weight = layer.weight.then(layout, lambda weight: weight.to(memory_format=layout))
    else:
        layer.x = emit.call("contiguous", layer.x, memory_format=layout)


def lower_stock(emit: Emitter, layer: Layer) -> Value:
    """The layer as PyTorch's own operator, then its residual and activation."""
    if layer.x.result.ndim == 3:
        layer.choices.discard("channels_last")
    if layer.has("channels_last"):
        lay_out(emit, layer)
    function = (F.conv1d, F.conv2d, F.conv3d)[layer.x.result.ndim - 3] if layer.is_conv else F.linear
    weight = layer.weight
    if not layer.is_conv and isinstance(weight, Constant):
        weight = weight.then("contiguous", torch.Tensor.contiguous)
    result = emit.call(function, layer.x, weight, layer.bias, *layer.geometry, title=function.__name__)
    return with_epilogue(emit, result, layer)


def with_epilogue(emit: Emitter, result: Value, layer: Layer) -> Value:
    """Apply the layer's residual and activation as steps of their own."""
    if layer.residual is not None:
        # `y += residual` keeps y's dtype, and `y + residual` takes the wider one.
        in_place = info(layer.node).keeps_dtype or layer.residual.dtype == result.dtype
        result = emit.call("add_" if in_place else "add", result, layer.residual)
    return emit.call(ops.activate, result, layer.activation) if layer.activation else result
