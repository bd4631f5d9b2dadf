"""Count the FLOPs of a graph's linears, convs, matmuls, attention and recurrent layers, for any sizes."""

from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache, partial
from typing import Any

from torch import Tensor
from torch.fx import Graph, Node

from bf16lab.kernels.sizes import Evaluator, Size, product
from bf16lab.transforms.graph import ops
from bf16lab.transforms.graph.nodes import aten, calls, info, is_constant, operands, traced
from bf16lab.transforms.graph.shapes import Shapes, UnknownSizeError

_CONVS = (ops.conv, aten.conv1d, aten.conv2d, aten.conv3d)
_TRANSPOSED = (aten.conv_transpose1d, aten.conv_transpose2d, aten.conv_transpose3d)
_RECURRENT = (aten.lstm.input, aten.gru.input, aten.rnn_tanh.input, aten.rnn_relu.input)


class GraphFlops:
    """Work whose size depends on a tensor's values is not counted."""

    def __init__(self, graph: Graph) -> None:
        shapes = Shapes(graph)
        fused: Size = 0
        total: Size = 0
        for node in graph.nodes:
            with suppress(UnknownSizeError):
                flops = 0 if is_constant(node) else 2 * _multiply_adds(node, shapes)
                total = total + flops
                if info(node).fused:
                    fused = fused + flops
        self._fixed = (fused, total) if isinstance(fused, int) and isinstance(total, int) else None
        self._evaluate = lru_cache(256)(partial(_evaluated, (fused, total)))

    def __call__(self, inputs: Sequence[Tensor]) -> tuple[int, ...]:
        """The FLOPs of one call that run on the back end's own kernels, and all of them."""
        return self._fixed or self._evaluate(tuple([tensor.shape for tensor in inputs]))


def _evaluated(sizes: Sequence[Size], shapes: Sequence[Sequence[int]]) -> tuple[int, ...]:
    return Evaluator(shapes).each(sizes)


def _multiply_adds(node: Node, shapes: Shapes) -> Size:
    def shape(argument: Any) -> tuple[Size, ...]:
        if not isinstance(traced(argument), Tensor):
            raise UnknownSizeError
        return shapes.sizes(traced(argument).shape)

    given = operands(node)
    if calls(node, ops.linear, aten.linear, aten.matmul, aten.mm, aten.bmm):
        return product([*shape(node), shape(given[0])[-1]])
    if calls(node, aten.addmm, aten.baddbmm):
        return product([*shape(node), shape(given[1])[-1]])
    if calls(node, *_TRANSPOSED) or (calls(node, aten.convolution) and given[6]):
        return product([*shape(given[0]), *shape(given[1])[1:]])
    if calls(node, *_CONVS, aten.convolution):
        return product([*shape(node), *shape(given[1])[1:]])
    if calls(node, aten.scaled_dot_product_attention):
        *rows, width = shape(given[0])
        return product([*rows, shape(given[1])[-2], width + shape(node)[-1]])
    if calls(node, aten.einsum) and len(given[1]) == 2 and "." not in given[0]:
        letters = given[0].replace(" ", "").partition("->")[0].replace(",", "")
        sizes = [size for tensor in given[1] for size in shape(tensor)]
        return product(dict(zip(letters, sizes, strict=True)).values())
    if calls(node, *_RECURRENT):
        weights = sum(product(shape(weight)) for weight in given[2] if len(shape(weight)) == 2)
        return product([*shape(given[0])[:-1], weights])
    return 0
