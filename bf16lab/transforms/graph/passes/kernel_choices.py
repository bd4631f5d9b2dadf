"""Passes that only mark nodes. Lowering acts on the marks, once it knows each node's dtype and kernel."""

from torch.fx import Graph

from bf16lab.transforms.graph import ops
from bf16lab.transforms.graph.nodes import find, fired, is_constant, operands, traced


def channels_last(graph: Graph) -> None:
    """Let convs hand each other channels-last tensors, with no conversion between them."""
    for node in find(graph, ops.conv):
        fired(node, "channels_last")


def prepack_weights(graph: Graph) -> None:
    """Reorder weights once into the blocked layout that oneDNN's kernels read."""
    for node in find(graph, ops.conv, ops.linear):
        if is_constant(node.args[1]):
            fired(node, "prepack_weights")


def pair_groups(graph: Graph) -> None:
    """Let two narrow groups of a conv run as one, with zeros between them, if that proves quicker."""
    for node in find(graph, ops.conv):
        width, groups = traced(node.args[1]).shape[1], operands(node)[6]
        if is_constant(node.args[1]) and groups % 2 == 0 and width in (4, 12):
            fired(node, "pair_groups")
