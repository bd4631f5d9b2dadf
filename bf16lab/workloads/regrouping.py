"""Deal the samples of some batches into batches of another size."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from bf16lab.core import trees
from bf16lab.workloads.batch import Batch

_ARRAYS = (Tensor, np.ndarray)


def regroup(batches: Sequence[Batch], size: int, *, drop_last: bool = False) -> tuple[list[Batch], bool]:
    """Every sample once, in batches of `size`. Only batches that are alike in all but their size are mixed.

    Args:
        batches: The first one tells which arrays are batched: those whose first dimension is its size.
        size: The samples in each new batch. The last batch of each kind may have fewer.
        drop_last: Leave out such a short batch, unless it is the only one of its kind.

    Returns:
        The new batches, and whether samples had to be repeated to fill the first.
    """
    shared = {name for name, array in _arrays(batches[0]).items() if array.shape[:1] != (batches[0].samples,)}
    kinds: dict[object, list[Batch]] = {}
    for batch in batches:
        kinds.setdefault(_kind(batch, shared), []).append(batch)
    regrouped: list[Batch] = []
    repeated = False
    for alike in kinds.values():
        total = sum(batch.samples for batch in alike)
        rows = torch.arange(total)
        if not regrouped and total < size:
            rows, repeated = torch.arange(size) % total, True
        elif drop_last and total > size:
            rows = rows[: total - total % size]
        regrouped += _select(alike, shared, rows.split(size))
    return regrouped, repeated


def _arrays(batch: Batch) -> dict[str, Any]:
    found: dict[str, Any] = {}
    trees.map_named(found.setdefault, batch, kinds=_ARRAYS)
    return found


def _batched(batch: Batch, shared: set[str]) -> dict[str, Any]:
    size = (batch.samples,)
    return {name: a for name, a in _arrays(batch).items() if name not in shared and a.shape[:1] == size}


def _has_listed_labels(batch: Batch) -> bool:
    """Whether the labels are a plain list with an entry for each sample, such as class names."""
    target = batch.target
    has_one_each = isinstance(target, (list, tuple)) and len(target) == batch.samples
    return has_one_each and not _arrays(Batch(target=target))


def _kind(batch: Batch, shared: set[str]) -> object:
    """Equal for batches whose samples can share a batch."""
    batched = _batched(batch, shared)

    def describe(name: str, array: Any) -> object:
        if name in batched:
            return array.shape[1:], array.dtype, array.device
        values = (
            trees.stored_bytes(array.to_dense())[0].clone().numpy() if isinstance(array, Tensor) else array
        )
        return array.shape, array.dtype, hash(values.tobytes())

    described = trees.map_named(describe, batch, kinds=_ARRAYS)
    target = "listed" if _has_listed_labels(batch) else described.target
    return repr((described.args, described.kwargs, target))


def _select(alike: list[Batch], shared: set[str], selections: Sequence[Tensor]) -> list[Batch]:
    """A batch for each selection of rows from all of `alike`."""
    parts = [_batched(batch, shared) for batch in alike]
    pools: dict[str, Any] = {}
    for name, array in parts[0].items():
        pieces = [part[name] for part in parts]
        pools[name] = torch.cat(pieces) if isinstance(array, Tensor) else np.concatenate(pieces)
    labels = [label for batch in alike if _has_listed_labels(batch) for label in batch.target]

    def take(rows: list[int]) -> Batch:
        chosen: Batch = trees.map_named(
            lambda name, array: pools[name][rows] if name in pools else array, alike[0], kinds=_ARRAYS
        )
        return Batch(chosen.args, chosen.kwargs, [labels[row] for row in rows] if labels else chosen.target)

    return [take(rows.tolist()) for rows in selections]
