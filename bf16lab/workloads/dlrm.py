"""DLRM with MLPerf's layer sizes, in plain PyTorch: merging its lookups is left to the graph passes."""

from itertools import pairwise

import torch
from torch import Tensor, nn

from bf16lab.workloads import objectives
from bf16lab.workloads.batch import Batch
from bf16lab.workloads.data.criteo import COUNTS, TABLES, read_criteo
from bf16lab.workloads.options import LoadOptions
from bf16lab.workloads.workload import Workload

WIDTH = 128


def _mlp(*sizes: int) -> list[nn.Module]:
    layers: list[nn.Module] = []
    for inputs, outputs in pairwise(sizes):
        linear = nn.Linear(inputs, outputs)
        nn.init.kaiming_normal_(linear.weight)
        layers += [linear, nn.ReLU()]
    return layers


class Interaction(nn.Module):
    """The dense features, then the dot product of each pair of feature vectors."""

    pairs: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("pairs", torch.tril_indices(TABLES + 1, TABLES + 1, -1), persistent=False)

    def forward(self, dense: Tensor, embeddings: list[Tensor]) -> Tensor:
        features = torch.stack([dense, *embeddings], dim=1)
        products = torch.bmm(features, features.transpose(1, 2))
        return torch.cat([dense, products[:, self.pairs[0], self.pairs[1]]], dim=1)


class DLRM(nn.Module):
    """Takes 13 numbers and 26 ids for each sample, and returns the logit of a click."""

    def __init__(self, table_rows: int) -> None:
        super().__init__()
        self.bottom = nn.Sequential(*_mlp(COUNTS, 512, 256, WIDTH))
        self.tables = nn.ModuleList(
            nn.Embedding.from_pretrained(
                torch.empty(table_rows, WIDTH).uniform_(-0.2, 0.2), freeze=False, sparse=True
            )
            for _ in range(TABLES)
        )
        self.interaction = Interaction()
        self.top = nn.Sequential(*_mlp(WIDTH + self.interaction.pairs.shape[1], 1024, 1024, 512, 256, 1)[:-1])

    def forward(self, dense: Tensor, ids: Tensor) -> Tensor:
        embeddings = [table(ids[:, i]) for i, table in enumerate(self.tables)]
        return self.top(self.interaction(self.bottom(dense), embeddings)).squeeze(1)  # type: ignore[no-any-return]


def load(options: LoadOptions) -> Workload:
    options.refuse("pretrained", "length")
    table_rows = options.table_rows or 100_000
    wanted = options.batch * options.batches
    if options.data:
        counts, ids, clicks = read_criteo(options.data, wanted)
        if len(ids) < options.batch:
            raise ValueError(f"{options.data} has {len(ids)} rows, too few for batch={options.batch}.")
        dense, ids = counts.clamp(min=0).log1p(), ids % table_rows
    else:
        dense, ids = torch.rand(wanted, COUNTS) * 2, torch.randint(table_rows, (wanted, TABLES))
        clicks = (torch.rand(wanted) < 0.25).float()
    rows = torch.arange(len(ids) // options.batch * options.batch).split(options.batch)
    batches = [
        Batch((dense[part], ids[part]), target=None if clicks is None else clicks[part]) for part in rows
    ]
    return Workload.of(
        DLRM(table_rows),
        batches,
        loss=objectives.click_loss,
        random_weights=True,
        random_inputs=not options.data,
    )
