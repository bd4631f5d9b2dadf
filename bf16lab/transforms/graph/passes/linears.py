"""One wide matmul in place of several that read the same input, such as attention's Q, K and V."""

import operator
from collections import defaultdict
from collections.abc import Callable
from typing import Any

from torch.fx import Graph, Node

from bf16lab.transforms.graph import ops
from bf16lab.transforms.graph.nodes import (
    aten,
    find,
    fired,
    info,
    insert,
    is_constant,
    operands,
    replace,
    traced,
)


def merge_linears(graph: Graph, wanted: Callable[[Node], bool] = lambda _: True) -> None:
    groups: dict[Any, list[Node]] = defaultdict(list)
    for node in find(graph, ops.linear):
        x, weight, bias = operands(node)
        if not node.kwargs and is_constant(weight) and is_constant(bias) and wanted(node):
            groups[x, info(node).kept].append(node)
    for group in groups.values():
        if len(group) > 1:
            _merge(group)


def _merge(group: list[Node]) -> None:
    first = group[0]
    x = operands(first)[0]
    weights = [_hoisted(operands(node)[1], first) for node in group]
    widths = [traced(weight).shape[0] for weight in weights]
    bias = None
    if any(node.args[2] is not None for node in group):
        biases = [
            _hoisted(operands(node)[2], first) or insert(first, aten.new_zeros.default, weight, [width])
            for node, weight, width in zip(group, weights, widths, strict=True)
        ]
        bias = insert(first, aten.cat.default, biases)
    fake = aten.cat([traced(node) for node in group], -1)
    merged = insert(first, ops.linear, x, insert(first, aten.cat.default, weights), bias, val=fake)
    info(merged).covers = [info(node).module for node in group[1:]]
    info(merged).stack = list(dict.fromkeys(call for node in group for call in info(node).stack))
    for node in group:
        info(merged).fired.extend(info(node).fired)
    fired(merged, "merge_linears")
    pieces = insert(first, aten.split_with_sizes.default, merged, widths, -1)
    for index, node in enumerate(group):
        replace(node, insert(node, operator.getitem, pieces, index, val=traced(node)))


def _hoisted(constant: Any, before: Node) -> Any:
    """Move the computation of a constant ahead of `before`."""
    if isinstance(constant, Node) and constant > before:
        for source in constant.all_input_nodes:
            _hoisted(source, before)
        before.prepend(constant)
    return constant
