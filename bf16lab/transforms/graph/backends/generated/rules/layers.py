"""Linears and convs with constant weights. Images are kept channels-last."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import product
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from bf16lab.kernels.kernel import Contraction, Window
from bf16lab.kernels.sizes import ceil_divide
from bf16lab.kernels.terms import RESULT, Term
from bf16lab.kernels.views import DType, View, memory_order
from bf16lab.transforms.graph import ops
from bf16lab.transforms.graph.backends.generated.builder import Builder
from bf16lab.transforms.graph.backends.generated.errors import require
from bf16lab.transforms.graph.backends.generated.rules.moves import padded
from bf16lab.transforms.graph.nodes import aten, evaluate, is_constant

#: A conv with fewer input channels than this reads a whole line of its window as one tap, where it can.
_FEW_CHANNELS = 16


def _weight(node: Node) -> Tensor:
    require(is_constant(node))
    weight: Tensor = evaluate(node, {})
    require(weight.dtype == torch.float32 and weight.layout == torch.strided and weight.numel())
    return weight


def _operand_dtype(builder: Builder) -> DType:
    return "bf16" if builder.low else "fp32"


def _biased(builder: Builder, bias: Any) -> Term:
    return RESULT if bias is None else RESULT + builder.floats(bias)


def _linear(builder: Builder, x: Any, weight_node: Node, bias: Any) -> View:
    weight, source, dtype = _weight(weight_node), builder.floats(x), _operand_dtype(builder)
    order = [*memory_order(source.strides[:-1]), source.rank - 1]
    layer = Contraction(weight.shape[1], weight.shape[0], builder.low)
    result = builder.allocate(dtype, [*source.shape[:-1], layer.columns], order)
    rows = builder.with_adjacent_rows(source, dtype).permuted(order)
    operands = rows, builder.constants.packed(weight_node, weight, layer)
    builder.emit(result.permuted(order), _biased(builder, bias), layer, operands)
    return result


def pixels(image: View) -> View:
    """(batch, channels, [height,] width) as (batch, height, width, channels)."""
    return (image if image.rank == 4 else image.unsqueezed(2)).permuted([0, 2, 3, 1])


def allocate_image(builder: Builder, dtype: DType) -> View:
    """This node's result, channels-last."""
    shape = builder.traced_shape()
    require(len(shape) in (3, 4))
    return builder.allocate(dtype, shape, [0, *range(2, len(shape)), 1])


def pair(values: Sequence[int], rank: int, missing: int) -> tuple[int, int]:
    """A setting for each of `rank` axes, or one for all, as (vertical, horizontal)."""
    require(all(isinstance(value, int) for value in values))
    return (values[0] if rank == 2 else missing), values[-1]


def _quickest_form(
    builder: Builder, layer: Contraction, image: View, weight: Tensor
) -> tuple[Contraction, View, Tensor]:
    """A conv that gives the same result sooner: the layer, its input as pixels, and its weight."""
    window, dtype = layer.window, _operand_dtype(builder)
    assert window is not None
    if window.size == (1, 1) and window.padding == (0, 0):
        image = builder.with_adjacent_rows(image, dtype)
        for dim, stride in enumerate(window.stride, 1):
            image = image.sliced(dim, 0, ceil_divide(image.shape[dim], stride), stride)
        return replace(layer, window=None), image, weight
    if layer.groups > 1 or layer.depth >= _FEW_CHANNELS or window.dilation[1] > 1:
        return layer, builder.with_adjacent_rows(image, dtype), weight
    # The pixels of one line of the window lie side by side, and can be read as the channels of one tap.
    (height, width), (above, beside) = window.size, window.padding
    if beside:
        image = padded(builder, image, [0, 0, beside, beside], 0, dtype, range(4))
    elif image.dtype != dtype or image.strides[2:] != (layer.depth, min(layer.depth - 1, 1)):
        image = builder.copy(image, dtype)
    shape = [*image.shape[:2], image.shape[2] - (width - 1), width * layer.depth]
    lines = image.restrided(shape, [*image.strides[:2], layer.depth, 1])
    window = replace(window, size=(height, 1), padding=(above, 0))
    return (
        replace(layer, depth=width * layer.depth, window=window),
        lines,
        weight.permute(0, 3, 1, 2).flatten(1, 2),
    )


def _conv(
    builder: Builder,
    x: Any,
    weight_node: Node,
    bias: Any,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    groups: int,
) -> View:
    rank = len(stride)
    require(rank <= 2)
    weight = _weight(weight_node)
    weight = weight if rank == 2 else weight.unsqueeze(2)
    window = Window(
        pair(weight.shape[2:], 2, 1), pair(stride, rank, 1), pair(padding, rank, 0), pair(dilation, rank, 1)
    )
    result = allocate_image(builder, _operand_dtype(builder))
    layer = Contraction(weight.shape[1], weight.shape[0], builder.low, groups, window)
    layer, image, weight = _quickest_form(builder, layer, pixels(builder.floats(x)), weight)
    operands = image, builder.constants.packed(weight_node, weight, layer)
    builder.emit(pixels(result), _biased(builder, bias), layer, operands)
    return result


def _transposed_conv(
    builder: Builder,
    x: Any,
    weight_node: Node,
    bias: Any,
    stride: Sequence[int],
    padding: Sequence[int],
    _output_padding: Sequence[int],
    groups: int,
    dilation: Sequence[int],
) -> View:
    """The output pixels that are a stride apart meet the same taps, so each such set is a plain conv."""
    weight, source = _weight(weight_node), builder.floats(x)
    rank = weight.ndim - 2
    require(source.rank == weight.ndim)
    weight = weight if rank == 2 else weight.unsqueeze(2)
    weight = weight.unflatten(0, (groups, -1)).transpose(1, 2).flatten(0, 1)
    strides, paddings, dilations = pair(stride, rank, 1), pair(padding, rank, 0), pair(dilation, rank, 1)
    require(
        all(
            strides[axis] <= weight.shape[2 + axis] and 1 in (strides[axis], dilations[axis])
            for axis in (0, 1)
        )
    )
    term, result = _biased(builder, bias), allocate_image(builder, _operand_dtype(builder))
    image = builder.with_adjacent_rows(pixels(source), _operand_dtype(builder))
    for phases in product(*map(range, strides)):
        target, kernel, before = pixels(result), weight, []
        for axis, (phase, step) in enumerate(zip(phases, strides, strict=True)):
            skipped, first_tap = divmod(phase + paddings[axis], step)
            taps = list(range(first_tap, weight.shape[2 + axis], step))[::-1]
            kernel = kernel.index_select(2 + axis, torch.tensor(taps, device="cpu"))
            before.append((len(taps) - 1) * dilations[axis] - skipped)
            target = target.sliced(1 + axis, phase, ceil_divide(target.shape[1 + axis] - phase, step), step)
        if 0 not in target.shape:
            window = Window(pair(kernel.shape[2:], 2, 1), (1, 1), pair(before, 2, 0), dilations)
            layer = Contraction(kernel.shape[1], kernel.shape[0], builder.low, groups, window)
            packed = builder.constants.packed(weight_node, kernel, layer, (phases, strides, paddings))
            builder.emit(target, term, layer, (image, packed))
    return result


RULES: dict[Any, Callable[..., Any]] = {
    ops.linear: _linear,
    ops.conv: _conv,
    aten.conv_transpose1d: _transposed_conv,
    aten.conv_transpose2d: _transposed_conv,
}
