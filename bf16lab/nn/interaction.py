"""DLRM's feature interaction."""

import torch
from torch import Tensor, nn


def pick_pairs(products: Tensor, pairs: Tensor) -> Tensor:
    """`products[:, i, j]` for `pairs = i * n + j`. One flat gather beats indexing with two tensors."""
    return products.flatten(1).gather(1, pairs.expand(products.shape[0], -1))


class DotInteraction(nn.Module):
    """The dense features, followed by the dot product of every pair among them and the embeddings.

    Takes (batch, width) and (batch, tables, width). Pairs come in the order of `torch.tril_indices`;
    `with_self` adds each vector's product with itself.
    """

    def __init__(self, *, with_self: bool = False) -> None:
        super().__init__()
        self.with_self = with_self

    def forward(self, dense: Tensor, embeddings: Tensor) -> Tensor:
        features = torch.cat([dense.unsqueeze(1), embeddings], dim=1)
        count = features.shape[1]
        i, j = torch.tril_indices(count, count, 0 if self.with_self else -1, device=dense.device)
        products = torch.bmm(features, features.transpose(1, 2))
        return torch.cat([dense, pick_pairs(products, i * count + j)], dim=1)
