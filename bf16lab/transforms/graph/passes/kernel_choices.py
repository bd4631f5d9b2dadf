"""Passes that only mark nodes. Lowering acts on the marks, once it knows each node's dtype and kernel."""

from torch.fx import Graph

from bf16lab.transforms.graph import ops
from bf16lab.transforms.graph.nodes import find, fired, is_constant, traced


def channels_last(graph: Graph) -> None:
    """Let convs hand each other channels-last tensors, with no conversion between them."""
    for node in find(graph, ops.conv):
        if traced(node).ndim in (4, 5):
            fired(node, "channels_last")


def prepack_weights(graph: Graph) -> None:
    """Reorder weights once into the blocked layout that oneDNN's kernels read."""
    for node in find(graph, ops.conv, ops.linear):
        if is_constant(node.args[1]):
            fired(node, "prepack_weights")
