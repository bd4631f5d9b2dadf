"""Move work that does not depend on the inputs out of the forward."""

from torch.fx import Graph, Node

from bf16lab.core import _torch
from bf16lab.transforms.graph import ops
from bf16lab.transforms.graph.nodes import (
    absorb,
    arguments,
    aten,
    calls,
    fired,
    info,
    insert,
    is_constant,
    is_pure,
    leave,
    only_user,
    operands,
    traced,
)

_TRANSPOSED = (aten.conv_transpose1d, aten.conv_transpose2d, aten.conv_transpose3d)


def fold_constants(graph: Graph) -> None:
    """Compute once whatever follows from the weights and the sizes alone: masks, positions, weight norms."""
    for node in graph.nodes:
        if is_pure(node) and all(map(is_constant, node.all_input_nodes)):
            info(node).constant = True
    for node in graph.nodes:
        if node.op == "call_function" and is_constant(node) and not all(map(is_constant, node.users)):
            fired(node, "fold_constants")
    # With free sizes such work cannot be folded. It stays in FP32 all the same, so that every size agrees.
    from_values: set[Node] = set()
    for node in graph.nodes:
        reads_values = info(node).input is not None or any(
            source in from_values for source in node.all_input_nodes
        )
        if (reads_values and not calls(node, aten.sym_size)) or (
            _torch.is_operator(node.target) and not is_pure(node)
        ):
            from_values.add(node)
        elif not is_constant(node):
            info(node).kept = True


def fold_batch_norm(graph: Graph) -> None:
    """Scale the weights of the conv or linear before each batch norm, in FP32, and drop the norm."""
    for norm in graph.nodes:
        if is_constant(norm) or not (statistics := _statistics(norm)):
            continue
        layer = operands(norm)[0]
        result = norm if calls(norm, aten.batch_norm) else next(iter(norm.users))
        if reason := _why_not_foldable(norm, layer, statistics):
            leave(norm, reason)
            continue
        gamma, beta, mean, variance, eps = statistics
        groups = 0
        if calls(layer, *_TRANSPOSED):
            groups = arguments(layer)["groups"]
            layer.args, layer.kwargs = (*layer.args, None)[: max(3, len(layer.args))], layer.kwargs
        _, weight, bias = operands(layer)[:3]
        # The norm's statistics may be computed after the layer, so the layer moves down to the norm.
        norm.prepend(layer)
        scaled = insert(layer, ops.folded_weight, weight, gamma, variance, eps, groups, val=traced(weight))
        layer.update_arg(1, scaled)
        shifted = insert(layer, ops.folded_bias, bias, gamma, beta, mean, variance, eps, val=traced(mean))
        layer.update_arg(2, shifted)
        fired(layer, "fold_batch_norm")
        absorb(layer, result)
        if result is not norm:
            graph.erase_node(norm)


def _statistics(node: Node) -> list[Node | float | None]:
    """A batch norm's gamma, beta, mean, variance and epsilon, or nothing for any other node."""
    name = getattr(node.target, "__name__", "").partition(".")[0]
    if name != "batch_norm" and not (name == "_native_batch_norm_legit_no_training" and len(node.users) == 1):
        return []
    given = arguments(node)
    if given.get("training"):
        given["running_mean"] = None
    return [given[key] for key in ("weight", "bias", "running_mean", "running_var", "eps")]


def _why_not_foldable(norm: Node, layer: Node, statistics: list[Node | float | None]) -> str | None:
    if statistics[2] is None:
        return "this batch norm uses the batch's own statistics"
    if not calls(layer, ops.conv, ops.linear, *_TRANSPOSED):
        return "no conv or linear comes straight before this batch norm"
    if traced(layer).ndim != traced(layer.args[1]).ndim:
        return "this batch norm is not over the layer's output channels"
    if len(layer.users) > 1:
        return "the value before this batch norm is also read elsewhere"
    if only_user(layer) is not norm:
        return "this batch norm and the layer before it are in different precisions"
    if not all(map(is_constant, [*statistics, *layer.args[1:3]])):
        return "the weights around this batch norm are computed on each call"
    return None
