"""Many embedding tables of one width, stored as one and read with one lookup."""

from collections.abc import Sequence
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from bf16lab.core.messages import unknown


def table_bounds(rows: Sequence[int], device: torch.device | None = None) -> tuple[Tensor, Tensor]:
    """Where each table starts in the merged one, and its number of rows."""
    sizes = torch.tensor(list(rows), device=device)
    return sizes.cumsum(0) - sizes, sizes


def merged_rows(ids: Tensor, starts: Tensor, sizes: Tensor) -> Tensor:
    """Ids as rows of the merged table.

    An id outside its own table becomes -1, which the lookup refuses, where it would read a neighbour's row.
    """
    return torch.where((ids >= 0) & (ids < sizes), ids + starts, -1)


def merged_bags(
    weight: Tensor,
    ids: Sequence[Tensor],
    offsets: Sequence[Tensor],
    starts: Tensor,
    sizes: Tensor,
    mode: str,
    sparse: bool = False,
) -> Tensor:
    """Pool each table's bags, given as `nn.EmbeddingBag` takes them, into (bags, tables, width)."""
    lengths = torch.tensor([len(part) for part in ids], device=weight.device)
    flat = torch.cat(list(ids))
    table = torch.repeat_interleave(lengths, output_size=len(flat))
    bounds = torch.stack(list(offsets))
    if bounds[:, :1].any() or (bounds > lengths[:, None]).any():
        raise ValueError("Each table's offsets must start at 0 and stay within its ids.")
    bounds = bounds + (lengths.cumsum(0) - lengths)[:, None]
    rows = merged_rows(flat, starts[table], sizes[table])
    pooled = F.embedding_bag(rows, weight, bounds.flatten(), mode=mode, sparse=sparse)
    return pooled.unflatten(0, bounds.shape).transpose(0, 1)  # type: ignore[no-any-return]


class _MergedTables(nn.Module):
    starts: Tensor
    sizes: Tensor

    def __init__(self, rows: Sequence[int], width: int, *, sparse: bool = False) -> None:
        super().__init__()
        if not rows or min(rows) < 1:
            raise ValueError(f"Give one or more tables, each with one or more rows, not {list(rows)}.")
        self.rows = tuple(rows)
        self.sparse = sparse
        self.weight = nn.Parameter(torch.randn(sum(rows), width))
        for name, bound in zip(("starts", "sizes"), table_bounds(rows), strict=True):
            self.register_buffer(name, bound, persistent=False)

    @classmethod
    def from_tables(cls, tables: Sequence[nn.Embedding] | Sequence[nn.EmbeddingBag]) -> Self:
        """Merge copies of existing tables.

        Args:
            tables: They must agree in width and options.

        Returns:
            One module with all their rows.
        """
        for option in ("embedding_dim", "sparse", "mode"):
            if len({getattr(table, option, None) for table in tables}) > 1:
                raise ValueError(f"The tables differ in {option}, so they cannot be merged.")
        for option in ("padding_idx", "max_norm", "scale_grad_by_freq", "include_last_offset"):
            if any(getattr(t, option, None) is not None and getattr(t, option) is not False for t in tables):
                raise ValueError(f"Tables with {option} cannot be merged.")
        merged = cls([table.num_embeddings for table in tables], 0, sparse=any(t.sparse for t in tables))
        merged.weight = nn.Parameter(torch.cat([table.weight.detach() for table in tables]))
        if isinstance(merged, MergedEmbeddingBag) and isinstance(tables[0], nn.EmbeddingBag):
            merged.mode = tables[0].mode
        return merged.to(merged.weight.device)

    def extra_repr(self) -> str:
        return f"tables={len(self.rows)}, rows={sum(self.rows)}, width={self.weight.shape[1]}"


class MergedEmbedding(_MergedTables):
    """One `nn.Embedding` for each entry of `rows`: ids (..., tables) give (..., tables, width).

    Args:
        rows: The number of rows of each table.
        width: The size of each embedding.
        sparse: Whether the weight's gradient is sparse.
    """

    def forward(self, ids: Tensor) -> Tensor:
        if ids.shape[-1:] != self.sizes.shape:
            raise ValueError(f"Expected ids of shape (..., {len(self.rows)}), got {tuple(ids.shape)}.")
        return F.embedding(merged_rows(ids, self.starts, self.sizes), self.weight, sparse=self.sparse)


class MergedEmbeddingBag(_MergedTables):
    """One `nn.EmbeddingBag` for each entry of `rows`: each table's ids and offsets give (bags, tables, width).

    Args:
        rows: The number of rows of each table.
        width: The size of each embedding.
        mode: How a bag is reduced: "sum", "mean" or "max".
        sparse: Whether the weight's gradient is sparse.
    """

    def __init__(self, rows: Sequence[int], width: int, *, mode: str = "mean", sparse: bool = False) -> None:
        super().__init__(rows, width, sparse=sparse)
        if mode not in ("sum", "mean", "max"):
            raise unknown("mode", mode, ("sum", "mean", "max"))
        self.mode = mode

    def forward(self, ids: Sequence[Tensor], offsets: Sequence[Tensor]) -> Tensor:
        if not len(ids) == len(offsets) == len(self.rows):
            raise ValueError(f"Expected ids and offsets for {len(self.rows)} tables.")
        return merged_bags(self.weight, ids, offsets, self.starts, self.sizes, self.mode, self.sparse)
