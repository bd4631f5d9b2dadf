"""The work on queries, keys and values between their linear and the attention."""

from typing import Any

from torch import Tensor
from torch.fx import Graph, Node

from bf16lab.transforms.graph.nodes import (
    arguments,
    aten,
    calls,
    find,
    fired,
    info,
    insert,
    is_fp32,
    only_user,
    operands,
    replace,
    same_sizes,
    traced,
)


def signed(sin: Tensor) -> Tensor:
    """With its first half negated."""
    result = sin.clone()
    result[..., : sin.shape[-1] // 2].neg_()
    return result


def rotated(x: Tensor, cos: Tensor, signed_sin: Tensor) -> Tensor:
    wide = x.float() if cos.itemsize > x.itemsize else x
    return (wide * cos).addcmul_(wide.roll(x.shape[-1] // 2, -1), signed_sin)


def rotary(graph: Graph) -> None:
    """`x * cos + cat([-second half, first half]) * sin`, in three operators in place of seven."""
    signs: dict[tuple[Node, bool], Node] = {}
    for add in find(graph, aten.add.Tensor):
        if not (found := _rotation(add)):
            continue
        x, cos, sin = found
        key = sin, info(add).kept
        if key not in signs:
            signs[key] = insert(add, signed, sin, val=traced(sin))
        new = insert(add, rotated, x, cos, signs[key], val=traced(add))
        fired(new, "rotary")
        replace(add, new)
    graph.eliminate_dead_code()


def _rotation(add: Node) -> tuple[Node, Node, Node] | None:
    products = operands(add)
    if add.kwargs or info(add).keeps_dtype:
        return None
    if not all(calls(product, aten.mul.Tensor) and only_user(product) is add for product in products):
        return None
    (x, cos), (swapped, sin) = map(operands, products)
    if not all(map(is_fp32, (x, cos, sin))) or not _is_half_turn(swapped, x):
        return None
    alike = same_sizes(traced(cos).shape, traced(sin).shape)
    return (x, cos, sin) if alike and same_sizes(traced(sin).shape[-1:], traced(x).shape[-1:]) else None


def _is_half_turn(node: Any, x: Node) -> bool:
    if not calls(node, aten.cat) or not traced(x).ndim or not isinstance(width := traced(x).shape[-1], int):
        return False
    last = (-1, traced(x).ndim - 1)

    def is_part(part: Any, start: int, end: int) -> bool:
        if not calls(part, aten.slice.Tensor):
            return False
        source, dim, *bounds = arguments(part).values()
        fixed = not any(isinstance(bound, Node) for bound in bounds)
        return source is x and dim in last and fixed and slice(*bounds).indices(width) == (start, end, 1)

    parts, dim = arguments(node).values()
    if width % 2 or dim not in last or len(parts) != 2 or not calls(parts[0], aten.neg):
        return False
    return is_part(parts[0].args[0], width // 2, width) and is_part(parts[1], 0, width // 2)


def share_heads(graph: Graph) -> None:
    """Give attention its keys and values before they are repeated for each head of a group."""
    for node in find(graph, aten.scaled_dot_product_attention):
        keys, values = map(_unrepeated, operands(node)[1:3])
        # On a GPU the quick kernels refuse grouped heads beside a mask.
        if keys is None or values is None or traced(node).device.type != "cpu":
            continue
        q, k, v, few_k, few_v = (traced(source).shape for source in (*operands(node)[:3], keys, values))
        if len(q) == 4 and same_sizes([k[1], v[1], few_k[1]], [q[1], q[1], few_v[1]]):
            node.args = node.args[0], keys, values, *node.args[3:]
            node.update_kwarg("enable_gqa", True)
            fired(node, "share_heads")
    graph.eliminate_dead_code()


def _unrepeated(node: Any) -> Any:
    """`x`, for `x[:, :, None].expand(...).reshape(...)` that repeats each of its heads."""
    if not (calls(node, aten.reshape) and calls(wide := node.args[0], aten.expand)):
        return None
    if not calls(spread := wide.args[0], aten.unsqueeze) or spread.args[1] != 2:
        return None
    x = operands(spread)[0]
    before, between, after = (traced(step).shape for step in (x, wide, node))
    if (len(before), len(between), len(after)) != (4, 5, 4):
        return None
    kept = same_sizes([*between[:2], *between[3:]], before)
    return x if kept and same_sizes([after[0], *after[2:]], [before[0], *before[2:]]) else None
