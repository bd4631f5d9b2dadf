"""Embeddings, bags, and the pairs that DLRM picks from its dot products."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import Node

from bf16lab.kernels.kernel import Bags, Lookup, Pick
from bf16lab.kernels.sizes import product
from bf16lab.kernels.terms import RESULT
from bf16lab.kernels.views import DType, View
from bf16lab.nn.embedding import merged_bags
from bf16lab.nn.interaction import pick_pairs
from bf16lab.transforms.graph.backends.generated.builder import Builder
from bf16lab.transforms.graph.backends.generated.errors import require
from bf16lab.transforms.graph.nodes import aten, evaluate, is_constant, operands
from bf16lab.transforms.graph.passes.embeddings import lookup_across

#: Kernels read a copy of a table. One with more elements than this is not copied just to stay in FP32.
_LARGE_TABLE = 1 << 20


def _table(builder: Builder, tables: Sequence[Node], dtype: DType) -> View:
    require(all(map(is_constant, tables)))
    values = [evaluate(table, {}) for table in tables]
    require(all(value.dtype == torch.float32 and value.ndim == 2 and value.numel() for value in values))
    require(dtype == "bf16" or len(tables) > 1 or values[0].numel() <= _LARGE_TABLE)
    return builder.constants.joined(tables, dtype)


def _ids(builder: Builder, argument: Any) -> View:
    view = builder.view(argument)
    require(view.dtype in ("int32", "int64"))
    return view


def _lookup(builder: Builder, tables: Sequence[Node], ids_node: Any, *bounds: Any) -> View:
    """`bounds` has where each column's table starts among the joined ones, and how long it is."""
    ids = _ids(builder, ids_node)
    table = _table(builder, tables, builder.result_dtype([]))
    result = builder.allocate(table.dtype, [*ids.shape, table.shape[1]])
    reads = [table, ids, *(_ids(builder, bound).expanded(ids.shape) for bound in bounds)]
    builder.emit(result, RESULT, Lookup(), reads, ("embedding",))
    return result


def _bag(builder: Builder, *arguments: Any) -> list[View]:
    table_node, ids_node, offsets_node, _by_frequency, mode, _sparse, weights, with_end, *padding = arguments
    require(weights is None and not with_end and all(index is None for index in padding))
    require(all(user.args[1] == 0 or not user.users for user in builder.node.users))
    ids, offsets = _ids(builder, ids_node), _ids(builder, offsets_node)
    require(ids.rank == 1)
    table = _table(builder, [table_node], builder.result_dtype([]))
    result = builder.allocate(table.dtype, [offsets.shape[0], table.shape[1]])
    builder.emit(result, RESULT, Bags(("sum", "mean", "max")[mode]), [table, ids, offsets])
    return [result] * 4  # Nothing reads the other three.


def _merged_bags(
    builder: Builder, joined: Node, ids: Sequence[Any], offsets: Sequence[Any], *rest: Any
) -> View:
    starts, lengths = (evaluate(bound, {}).tolist() for bound in rest[:2])
    whole = _table(builder, operands(joined)[0], builder.result_dtype([]))
    bags = _ids(builder, offsets[0]).shape[0]
    result = builder.allocate(whole.dtype, [bags, len(ids), whole.shape[1]])
    for index, (start, length) in enumerate(zip(starts, lengths, strict=True)):
        reads = whole.sliced(0, start, length), _ids(builder, ids[index]), _ids(builder, offsets[index])
        require(length and reads[2].shape == (bags,))
        builder.emit(result.selected(1, index), RESULT, Bags(rest[2]), reads, ("embedding_bag",))
    return result


def _pick_pairs(builder: Builder, products: Any, pairs: Node) -> View:
    view = builder.floats(products)
    rows = builder.reshape(view, [view.shape[0], product(view.shape[1:])])
    columns = _ids(builder, pairs)
    require(is_constant(pairs) and columns.rank == 1)
    result = builder.allocate(builder.result_dtype([view]), [rows.shape[0], columns.shape[0]])
    builder.emit(result, RESULT, Pick(), [rows, columns], ("gather",))
    return result


RULES: dict[Any, Callable[..., Any]] = {
    aten.embedding: lambda builder, table, ids, *_: _lookup(builder, [table], ids),
    lookup_across: _lookup,
    aten.embedding_bag: _bag,
    merged_bags: _merged_bags,
    pick_pairs: _pick_pairs,
}
