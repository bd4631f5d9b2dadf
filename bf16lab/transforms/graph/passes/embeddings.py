"""The two operators that recommenders spend their overhead on: many small lookups, and pairwise dots."""

import operator
from collections.abc import Hashable
from itertools import groupby
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Graph, Node

from bf16lab.nn.embedding import merged_bags, merged_rows, table_bounds
from bf16lab.nn.interaction import pick_pairs
from bf16lab.transforms.graph.nodes import (
    arguments,
    aten,
    calls,
    find,
    fired,
    info,
    insert,
    is_constant,
    is_fp32,
    only_user,
    operands,
    replace,
    same_sizes,
    traced,
)


def merged_lookup(weight: Tensor, ids: Tensor, starts: Tensor, sizes: Tensor) -> Tensor:
    return F.embedding(merged_rows(ids, starts, sizes), weight)


def lookup_across(tables: list[Tensor], ids: Tensor, starts: Tensor, sizes: Tensor) -> Tensor:
    """`merged_lookup` in `cat(tables)`. The proof runs this form, which copies no table."""
    rows = merged_rows(ids, starts, sizes)
    result, start = tables[0].new_full((*rows.shape, tables[0].shape[1]), torch.nan), 0
    for table in tables:
        inside = (rows >= start) & (rows < start + len(table))
        result[inside] = table[rows[inside] - start]
        start += len(table)
    return result


def _flat_pairs(i: Tensor, j: Tensor, rows: int, columns: int) -> Tensor:
    return i.long() % rows * columns + j.long() % columns


def merge_embeddings(graph: Graph) -> None:
    """One lookup in one table, for neighbouring lookups whose results are stacked or concatenated."""
    for join in find(graph, aten.stack, aten.cat):
        parts, dim = arguments(join).values()
        stacked = calls(join, aten.stack)
        rank = traced(join).ndim
        if not is_fp32(join) or dim % rank != rank - 1 - stacked:
            continue
        runs = [list(run) for _, run in groupby(parts, key=lambda part: _lookup_kind(part, join) or part)]
        if not any(_can_merge(run) for run in runs):
            continue
        pieces = []
        for run in runs:
            if _can_merge(run):
                merged = _merge(run, join)
                pieces.append(merged if stacked else insert(join, aten.flatten.using_ints, merged, -2))
            else:
                pieces += [
                    insert(join, aten.unsqueeze.default, part, -2) if stacked else part for part in run
                ]
        whole = pieces[0] if len(pieces) == 1 else insert(join, aten.cat.default, pieces, dim % rank)
        info(whole).traced = traced(join)
        replace(join, whole)
    graph.eliminate_dead_code()


def _lookup(part: Node) -> Node:
    return operands(part)[0] if part.target is operator.getitem and part.args[1] == 0 else part


def _lookup_kind(part: Node, join: Node) -> Hashable:
    """Equal for lookups that can be merged, and None for anything else."""
    lookup = _lookup(part)
    if not calls(lookup, aten.embedding, aten.embedding_bag) or is_constant(lookup) or not is_fp32(part):
        return None
    given = arguments(lookup)
    if only_user(part) is not join or not is_constant(given["weight"]):
        return None
    kind = traced(given["weight"]).shape[1], traced(given["indices"]).dtype
    if calls(lookup, aten.embedding):
        return kind
    plain = given["per_sample_weights"] is None and given.get("padding_idx") is None
    others_unused = all(user is part or not user.users for user in lookup.users)
    usable = (
        plain and others_unused and not given["include_last_offset"] and traced(given["indices"]).ndim == 1
    )
    return (*kind, given["mode"]) if usable else None


def _can_merge(run: list[Node]) -> bool:
    return len(set(run)) > 1


def _merge(run: list[Node], join: Node) -> Node:
    given = [arguments(_lookup(part)) for part in run]
    tables = list(dict.fromkeys(lookup["weight"] for lookup in given))
    bounds = insert(join, table_bounds, [traced(t).shape[0] for t in tables], traced(tables[0]).device)
    # Several lookups may read one table.
    order = [tables.index(lookup["weight"]) for lookup in given]
    starts, sizes = (
        insert(join, operator.getitem, insert(join, operator.getitem, bounds, i), order) for i in (0, 1)
    )
    ids = [lookup["indices"] for lookup in given]
    if "mode" in given[0]:
        offsets = [lookup["offsets"] for lookup in given]
        mode = ("sum", "mean", "max")[given[0]["mode"]]
        merged = insert(
            join, merged_bags, insert(join, aten.cat.default, tables), ids, offsets, starts, sizes, mode
        )
    else:
        fake = aten.stack([traced(column) for column in ids], -1)
        stacked = _columns_of(ids) or insert(join, aten.stack.default, ids, -1, val=fake)
        merged = insert(join, lookup_across, tables, stacked, starts, sizes)
    info(merged).module, *info(merged).covers = (info(part).module for part in run)
    info(merged).ends = [module for part in run for module in info(part).ends]
    fired(merged, "merge_embeddings")
    return merged


def _columns_of(ids: list[Node]) -> Any:
    """The tensor whose columns `ids` are, in order, if there is one."""
    if not all(calls(column, aten.select.int) for column in ids):
        return None
    whole = operands(ids[0])[0]
    shape = traced(whole).shape
    expected = [[(whole, dim, index) for dim in (-1, len(shape) - 1)] for index in range(len(ids))]
    in_order = all(tuple(column.args) in options for column, options in zip(ids, expected, strict=True))
    return whole if in_order and same_sizes(shape[-1:], [len(ids)]) else None


def dot_interaction(graph: Graph) -> None:
    """`bmm(features, features.T)[:, i, j]`, with the pairs picked by one flat gather."""
    for node in find(graph, aten.index.Tensor):
        products, indices = operands(node)
        if not calls(products, aten.bmm, aten.matmul) or traced(products).ndim != 3 or len(indices) != 3:
            continue
        everything, i, j = indices
        _, rows, columns = traced(products).shape
        if everything is None and isinstance(rows, int) and isinstance(columns, int) and _are_pairs(i, j):
            picked = insert(node, pick_pairs, products, insert(node, _flat_pairs, i, j, rows, columns))
            info(picked).traced = traced(node)
            fired(picked, "dot_interaction")
            replace(node, picked)


def _are_pairs(*indices: Any) -> bool:
    return all(
        isinstance(index, Node)
        and is_constant(index)
        and traced(index).ndim == 1
        and traced(index).dtype in (torch.int32, torch.int64)
        for index in indices
    )
