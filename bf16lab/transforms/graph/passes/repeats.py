"""Compute once what the model computes several times, such as a mask that each layer builds for itself."""

from torch.fx import Graph, Node

from bf16lab.transforms.graph.nodes import fired, info, is_constant, is_pure, may_be_view, replace


def share_repeats(graph: Graph) -> None:
    returned = _returned(graph)
    first: dict[str, Node] = {}
    for node in graph.nodes:
        if not is_pure(node) or is_constant(node) or node in returned:
            continue
        # As text, since 1, 1.0 and True are equal and give different dtypes.
        key = repr((node.target, node.args, node.kwargs, info(node).kept, info(node).keeps_dtype))
        # A module's last node stays, so that its error can be measured in its turn.
        if first.setdefault(key, node) is not node and not info(node).ends:
            if not may_be_view(node):
                fired(first[key], "share_repeats")
            replace(node, first[key])


def _returned(graph: Graph) -> set[Node]:
    """The nodes whose memory the caller may get, and write to."""
    returned = set(graph.output_node().all_input_nodes)
    for node in reversed(graph.nodes):
        if node in returned and may_be_view(node):
            returned.update(node.all_input_nodes)
    return returned
