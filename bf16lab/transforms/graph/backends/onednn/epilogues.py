"""Apply a residual add or an activation while a conv's or linear's result is still in registers."""

from torch.fx import Graph, Node

from bf16lab.transforms.graph import ops
from bf16lab.transforms.graph.nodes import (
    absorb,
    aten,
    calls,
    find,
    info,
    is_fp32,
    only_user,
    operands,
    same_sizes,
    traced,
)
from bf16lab.transforms.graph.passes.activations import activation_after


def conv_add(graph: Graph) -> None:
    """conv(x) + residual. Where both sides are convs, the later one takes the add."""
    for node in reversed(list(find(graph, ops.conv))):
        if node.args[6] == 1:  # PyTorch has no fused add for a grouped conv.
            _fuse_add(node)


def conv_activation(graph: Graph) -> None:
    """activation(conv(x)), and relu(conv(x) + residual)."""
    for node in find(graph, ops.conv):
        _fuse_activation(node, after_add=("relu",))


def linear_activation(graph: Graph) -> None:
    """activation(linear(x))."""
    for node in find(graph, ops.linear):
        _fuse_activation(node, after_add=())


def linear_add(graph: Graph) -> None:
    """linear(x) + residual."""
    for node in reversed(list(find(graph, ops.linear))):
        _fuse_add(node)


PASSES = {rewrite.__name__: rewrite for rewrite in (conv_add, conv_activation, linear_activation, linear_add)}


def _fuse_add(node: Node) -> None:
    add = only_user(node)
    if node.kwargs or not calls(add, aten.add.Tensor) or add.kwargs:
        return
    left, right = operands(add)
    residual = right if left is node else left
    if (
        residual is node
        or not is_fp32(residual)
        or not same_sizes(traced(residual).shape, traced(node).shape)
    ):
        return
    add.prepend(node)  # The residual may be computed after the layer.
    node.update_kwarg("residual", residual)
    info(node).keeps_dtype = left is node and info(add).keeps_dtype
    absorb(node, add)


def _fuse_activation(node: Node, after_add: tuple[str, ...]) -> None:
    if "activation" in node.kwargs or not (found := activation_after(node)):
        return
    activation, steps = found
    if "residual" in node.kwargs and activation[0] not in after_add:
        return
    node.update_kwarg("activation", activation)
    absorb(node, steps[-1])
    for step in reversed(steps[:-1]):
        node.graph.erase_node(step)
