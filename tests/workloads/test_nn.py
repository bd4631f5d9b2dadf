import pytest
import torch
from torch import nn

from bf16lab.nn import DotInteraction, MergedEmbedding, MergedEmbeddingBag

ROWS = (3, 7, 5)


def assert_same_gradients(merged, output, tables, expected):
    torch.testing.assert_close(output, expected)
    weights = torch.randn_like(expected)
    (output * weights).sum().backward()
    (expected * weights).sum().backward()
    assert merged.weight.grad.is_sparse == tables[0].sparse
    torch.testing.assert_close(
        merged.weight.grad.to_dense(), torch.cat([t.weight.grad.to_dense() for t in tables])
    )


@pytest.mark.parametrize("sparse", [False, True])
def test_merged_embedding_matches_separate_tables(sparse):
    tables = [nn.Embedding(rows, 4, sparse=sparse) for rows in ROWS]
    ids = torch.stack([torch.randint(rows, (20,)) for rows in ROWS], 1)
    merged = MergedEmbedding.from_tables(tables)
    assert_same_gradients(
        merged, merged(ids), tables, torch.stack([t(ids[:, i]) for i, t in enumerate(tables)], 1)
    )


@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
def test_merged_bags_match_separate_tables(mode):
    tables = [nn.EmbeddingBag(rows, 4, mode=mode) for rows in ROWS]
    ids = [torch.randint(rows, (count,)) for rows, count in zip(ROWS, (6, 0, 9), strict=True)]
    offsets = torch.tensor([[0, 2, 6], [0, 0, 0], [0, 0, 4]])
    merged = MergedEmbeddingBag.from_tables(tables)
    expected = torch.stack([t(i, o) for t, i, o in zip(tables, ids, offsets, strict=True)], 1)
    assert_same_gradients(merged, merged(ids, offsets), tables, expected)


def test_what_cannot_be_merged_is_refused():
    with pytest.raises(IndexError):
        MergedEmbedding(ROWS, 4)(torch.tensor([[3, 0, 0]]))
    with pytest.raises(ValueError, match="padding_idx"):
        MergedEmbedding.from_tables([nn.Embedding(3, 4, padding_idx=0)])
    with pytest.raises(ValueError, match="embedding_dim"):
        MergedEmbedding.from_tables([nn.Embedding(3, 4), nn.Embedding(3, 5)])


@pytest.mark.parametrize("with_self", [False, True])
def test_dot_interaction(with_self):
    dense, embeddings = (
        torch.randn(*shape, dtype=torch.float64, requires_grad=True) for shape in [(2, 4), (2, 3, 4)]
    )
    vectors = [dense, *embeddings.unbind(1)]
    dots = [(vectors[i] * vectors[j]).sum(1, keepdim=True) for i in range(4) for j in range(i + with_self)]
    module = DotInteraction(with_self=with_self)
    torch.testing.assert_close(module(dense, embeddings), torch.cat([dense, *dots], 1))
    assert torch.autograd.gradcheck(module, (dense, embeddings))
