"""A small transformer that predicts the next byte of a text. It learns in seconds, for `converge`."""

from functools import partial

import torch
from torch import Tensor, nn

from bf16lab.workloads import objectives
from bf16lab.workloads.batch import Batch
from bf16lab.workloads.data.text import read_text
from bf16lab.workloads.options import LoadOptions
from bf16lab.workloads.workload import Workload

_WIDTH, _HEADS, _LAYERS, _LENGTH = 64, 4, 2, 32
_CHARACTERS = 400_000


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm1, self.qkv, self.out = (
            nn.LayerNorm(_WIDTH),
            nn.Linear(_WIDTH, 3 * _WIDTH),
            nn.Linear(_WIDTH, _WIDTH),
        )
        self.norm2 = nn.LayerNorm(_WIDTH)
        self.mlp = nn.Sequential(nn.Linear(_WIDTH, 4 * _WIDTH), nn.GELU(), nn.Linear(4 * _WIDTH, _WIDTH))

    def forward(self, x: Tensor) -> Tensor:
        query, key, value = self.qkv(self.norm1(x)).unflatten(-1, (3, _HEADS, -1)).permute(2, 0, 3, 1, 4)
        future = torch.ones(x.shape[1], x.shape[1], dtype=torch.bool, device=x.device).triu(1)
        scores = (query @ key.mT).float().masked_fill(future, -torch.inf) * key.shape[-1] ** -0.5
        x = x + self.out((scores.softmax(-1).to(value.dtype) @ value).transpose(1, 2).flatten(2))
        return x + self.mlp(self.norm2(x))  # type: ignore[no-any-return]


class TinyGPT(nn.Module):
    def __init__(self, length: int) -> None:
        super().__init__()
        self.tokens, self.positions = nn.Embedding(256, _WIDTH), nn.Embedding(length, _WIDTH)
        self.blocks = nn.Sequential(*(Block() for _ in range(_LAYERS)))
        self.norm, self.head = nn.LayerNorm(_WIDTH), nn.Linear(_WIDTH, 256)
        for table in (self.tokens, self.positions):
            nn.init.normal_(table.weight, std=0.3)

    def forward(self, ids: Tensor) -> Tensor:
        x = self.tokens(ids) + self.positions(torch.arange(ids.shape[1], device=ids.device))
        return self.head(self.norm(self.blocks(x)))  # type: ignore[no-any-return]


def load(options: LoadOptions) -> Workload:
    options.refuse("pretrained", "table_rows")
    length = options.length or _LENGTH
    text = " ".join(read_text(options.data, _CHARACTERS).split()).encode()
    count = len(text) // (options.batch * (length + 1))
    if count <= options.batches:
        raise ValueError(
            f"{options.data or 'The built-in text'} makes {count} batches of {options.batch} x {length} bytes: too "
            f"few to test on {options.batches} and train on more. Lower batch or length, or give more text."
        )
    rows = torch.tensor(list(text[: count * options.batch * (length + 1)])).view(-1, length + 1)
    parts = rows[torch.randperm(len(rows))].split(options.batch)[:1000]
    batches = [Batch((part[:, :-1].clone(),), target=part[:, 1:].clone()) for part in parts]
    return Workload.of(
        TinyGPT(length),
        batches[: options.batches],
        train_batches=batches[options.batches :],
        optimizer=partial(torch.optim.SGD, lr=0.5, momentum=0.9),
        loss=objectives.cross_entropy,
        metric=objectives.perplexity,
        random_weights=True,
    )
