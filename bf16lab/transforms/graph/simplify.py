"""Bring a captured graph to the one form that passes expect.

Afterwards no operation depends on strides, and every conv and every matmul with a weight is `ops.conv`
or `ops.linear`, however the model spelled it.
"""

from typing import Any

import torch
from torch.fx import Graph, Node

from bf16lab.core import _torch
from bf16lab.transforms.graph import ops
from bf16lab.transforms.graph.nodes import (
    NodeInfo,
    arguments,
    aten,
    calls,
    evaluate,
    info,
    insert,
    is_constant,
    is_fp32,
    known_contiguous,
    operands,
    replace,
    same_sizes,
    traced,
)


def mark_module_results(graph: Graph) -> None:
    """Note on each node the modules whose call it ends, for the per-layer error."""
    last: dict[str, tuple[str, Node]] = {}
    for node in graph.nodes:
        if is_fp32(node):
            last.update((call, (module, node)) for call, module in info(node).stack)
    for module, node in reversed(last.values()):
        info(node).ends.append(module)


def simplify(graph: Graph) -> None:
    for node in graph.nodes:
        name = getattr(node.target, "__name__", "").partition(".")[0]
        if name == "_assert_tensor_metadata":
            graph.erase_node(node)
        elif _is_identity(node):
            replace(node, node.args[0])
        elif name in ("view", "_unsafe_view") and node.target is not aten.view.dtype:
            node.target = aten.reshape.default
        elif name == "view_as":
            node.target = aten.reshape_as.default
        elif calls(node, aten.where, aten.masked_fill) and any(map(_is_beyond_bf16, node.all_input_nodes)):
            info(node).kept = True
        elif _torch.is_operator(node.target) and node.target.namespace != "aten":
            _keep_traced_layout(node)
    for node in graph.nodes:
        if is_fp32(node) and not is_constant(node):
            _as_conv(node)
            _as_linear(node)
    for node in graph.nodes:
        _unflatten_linear(node)
    graph.eliminate_dead_code()


def restore_layouts(graph: Graph) -> None:
    """Make each result contiguous where the module's own is. The eager code around a graph may count on that."""
    output = graph.output_node()
    for result in output.all_input_nodes:
        fake = traced(result)
        if isinstance(fake, torch.Tensor) and fake.ndim > 2 and known_contiguous(fake):
            dense = insert(output, aten.contiguous.default, result, val=fake)
            dense.meta["info"] = NodeInfo(info(result).module, traced=fake, kept=info(result).kept)
            output.replace_input_with(result, dense)


def _is_identity(node: Node) -> bool:
    if calls(node, aten.alias, aten.detach):
        return True
    if calls(node, aten.contiguous):
        return known_contiguous(traced(node.args[0])) and "memory_format" not in node.kwargs
    # With free sizes, the colon in `x[:, i]` is traced as a slice.
    if calls(node, aten.slice.Tensor):
        return same_sizes(traced(node.args[0]).shape, traced(node).shape)
    # `.to(device)` is traced with the dtype filled in. `.float()` is another overload, and stays.
    if calls(node, aten.to.dtype_layout):
        before, after = traced(node.args[0]), traced(node)
        return bool((before.dtype, before.device) == (after.dtype, after.device))
    return False


def _is_beyond_bf16(node: Node) -> bool:
    """A mask's "minus infinity" is often FP32's lowest number, which BF16 would turn into a true one."""
    if not (is_constant(node) and is_fp32(node) and traced(node).ndim == 0):
        return False
    return bool(torch.finfo(torch.bfloat16).max < evaluate(node, {}).abs() < torch.inf)


def _keep_traced_layout(node: Node) -> None:
    """A custom operator may assume the strides that it always got."""
    for source in node.all_input_nodes:
        if isinstance(traced(source), torch.Tensor) and known_contiguous(traced(source)):
            node.replace_input_with(source, insert(node, aten.contiguous.default, source, val=traced(source)))


def _as_conv(node: Node) -> None:
    if not calls(node, aten.conv1d, aten.conv2d, aten.conv3d, aten.convolution):
        return
    given = arguments(node)
    shape = traced(given["weight"]).shape
    rank = len(shape) - 2
    if given.get("transposed") or traced(node).ndim != len(shape):
        return

    def per_axis(value: Any) -> list[Any]:
        values = list(value) if isinstance(value, (list, tuple)) else [value]
        return values * rank if len(values) == 1 else values

    dilation, padding = per_axis(given["dilation"]), given["padding"]
    if isinstance(padding, str):
        totals = [d * (k - 1) if padding == "same" else 0 for d, k in zip(dilation, shape[2:], strict=True)]
        if not all(isinstance(total, int) and total % 2 == 0 for total in totals):
            return
        padding = [total // 2 for total in totals]
    geometry = per_axis(given["stride"]), per_axis(padding), dilation, given["groups"]
    _become(node, ops.conv, given["input"], given["weight"], given["bias"], *geometry)


def _as_linear(node: Node) -> None:
    if calls(node, aten.linear):
        x, weight, bias = arguments(node).values()
    elif calls(node, aten.addmm.default) and not node.kwargs:
        bias, x, weight = operands(node)
    elif calls(node, aten.matmul, aten.mm):
        x, weight, bias = *operands(node), None
    else:
        return
    if not is_constant(weight) or traced(weight).ndim != 2 or traced(x).ndim < 2:
        return
    if bias is not None and not same_sizes(traced(bias).shape, traced(node).shape[-1:]):
        return
    if not calls(node, aten.linear):
        weight = insert(node, aten.t.default, weight, val=traced(weight).t())
    _become(node, ops.linear, x, weight, bias)


def _become(node: Node, target: Any, *args: Any) -> None:
    node.target, node.args, node.kwargs = target, args, {}


def _unflatten_linear(node: Node) -> None:
    """reshape(linear(reshape(x))) is linear(x) when the reshapes only flatten rows and put them back."""
    if not (calls(node, aten.reshape) and calls(linear := node.args[0], ops.linear)):
        return
    if len(linear.users) > 1 or not calls(flat := linear.args[0], aten.reshape):
        return
    x = operands(flat)[0]
    before, after = traced(x).shape, traced(node).shape
    widths = [*traced(flat).shape[-1:], *traced(linear).shape[-1:]]
    if len(before) > 1 and same_sizes([*before, *after[-1:]], [*after[:-1], *widths]):
        linear.update_arg(0, x)
        info(linear).traced = traced(node)
        replace(node, linear)
