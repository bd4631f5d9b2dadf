"""Turn plain in-place operations, such as `relu_` and `+=`, into functional ones, without tracing again."""

import operator

from torch.export import ExportedProgram
from torch.fx import Graph, Node

from bf16lab import _torch
from bf16lab.transforms.graph.nodes import DROPOUTS, aten, calls, may_be_view, operands, traced


def _makes_new_memory(node: Node) -> bool:
    if node.target is operator.getitem:
        return _makes_new_memory(operands(node)[0])
    return _torch.is_operator(node.target) and not may_be_view(node)


def _is_idle(node: Node) -> bool:
    return calls(node, aten.detach_) or (calls(node, *DROPOUTS, aten.dropout_) and not node.args[2])


def functionalized(program: ExportedProgram) -> ExportedProgram:
    """The general way, which traces again. It would take an idle dropout for a copy, so those become views."""
    for node in filter(_is_idle, program.graph.nodes):
        node.target, node.args = aten.alias.default, node.args[:1]
    program.graph_module.recompile()
    return program.run_decompositions({})  # type: ignore[no-any-return]


def remove_inplace(graph: Graph) -> bool:
    """False if some write could be seen through another tensor. The graph is then of no further use."""
    order = {node: index for index, node in enumerate(graph.nodes)}
    for node in filter(_is_idle, graph.nodes):
        node.replace_all_uses_with(operands(node)[0])
        graph.erase_node(node)
    for node in graph.nodes:
        if not _torch.writes_arguments(node.target):
            continue
        name, overload = node.target.__name__.split(".")
        functional = getattr(getattr(aten, name.removesuffix("_"), None), overload, None)
        written = node.args[0]
        if functional is None or _torch.writes_arguments(functional) or not isinstance(written, Node):
            return False
        others = [user for user in written.users if user is not node]
        private = all(order[user] < order[node] and _makes_new_memory(user) for user in others)
        dtypes = {getattr(traced(source), "dtype", None) for source in node.all_input_nodes}
        plain = dtypes <= {traced(node).dtype, None} or calls(node, aten.masked_fill_)
        if not (private and plain and _makes_new_memory(written)):
            return False
        node.target = functional
        node.meta["keeps_dtype"] = True
    return True
