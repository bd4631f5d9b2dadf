"""Which results may be stored in BF16 at no cost, because every reader would round them anyway."""

from torch.fx import Graph, Node

from bf16lab.nn.interaction import pick_pairs
from bf16lab.transforms.graph import ops
from bf16lab.transforms.graph.nodes import aten, calls, info

#: The operators that multiply in BF16.
MULTIPLYING = (
    *(ops.conv, ops.linear, aten.linear, aten.matmul, aten.mm, aten.bmm, aten.addmm, aten.baddbmm),
    *(aten.conv1d, aten.conv2d, aten.conv3d, aten.convolution, aten.scaled_dot_product_attention),
    *(aten.conv_transpose1d, aten.conv_transpose2d, aten.conv_transpose3d),
)
#: These multiply too, but in FP32 unless a kernel is generated for them.
OTHER_PRODUCTS = (aten.einsum, aten.tensordot, aten.lstm, aten.gru, aten.rnn_tanh, aten.rnn_relu)
#: These only move values, so rounding before them equals rounding after.
_MOVES = (
    *(aten.cat, aten.stack, aten.reshape, aten.flatten, aten.unflatten, aten.transpose, aten.permute),
    *(aten.unsqueeze, aten.squeeze, aten.contiguous, aten.expand, aten.slice, aten.select, pick_pairs),
)


def rounded_nodes(graph: Graph) -> set[Node]:
    rounded: set[Node] = set()

    def rounds(user: Node, node: Node) -> bool:
        if info(user).kept:
            return False
        if calls(user, *MULTIPLYING):
            return all(other is not node for other in _added(user))
        return user in rounded and calls(user, *_MOVES)

    for node in reversed(graph.nodes):
        if node.users and all(rounds(user, node) for user in node.users):
            rounded.add(node)
    return rounded


def _added(node: Node) -> list[object]:
    """The arguments of a product that are no factors: a bias or a mask."""
    if calls(node, aten.addmm, aten.baddbmm):
        return [node.args[0]]
    factors = 3 if calls(node, aten.scaled_dot_product_attention) else 2
    return [*node.args[factors:], *node.kwargs.values()]
