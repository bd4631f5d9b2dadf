"""Attention as matmuls, against FP64."""

import random

import pytest
import torch
import torch.nn.functional as F
from helpers import BF16_ONEDNN, Net, assert_agrees, distance
from torch import nn

from bf16lab import optimize
from bf16lab.transforms.graph.backends.onednn import attention, autotune


@pytest.mark.parametrize("seed", range(24))
def test_the_matmuls_give_what_the_definition_does(seed, monkeypatch):
    chance = random.Random(seed)
    monkeypatch.setattr(attention, "_FEWEST", 0)
    monkeypatch.setattr(attention, "_PIECE", chance.choice([1, 500, 2000, 10**6]))
    batch, groups, rows, columns = (chance.randint(1, most) for most in (5, 3, 12, 12))
    heads, scale = groups * chance.choice([1, 2]), chance.choice([None, 0.2])
    q = torch.randn(batch, rows, heads, 8).transpose(1, 2)
    k, v = torch.randn(batch, groups, columns, 8), torch.randn(batch, groups, columns, 6)
    given = [
        None,
        None,
        torch.ones(rows, columns, dtype=torch.bool),
        torch.rand(batch, 1, 1, columns) < 0.7,
        torch.rand(batch, 1, rows, columns) < 0.3,
        torch.randn(1, heads, rows, columns),
    ][seed % 6]
    causal = seed % 6 == 1
    wide = given.double() if seed % 6 == 5 else given
    options = {"is_causal": causal, "scale": scale, "enable_gqa": True}
    expected = F.scaled_dot_product_attention(q.double(), k.double(), v.double(), wide, **options)
    actual = attention.by_matmuls(q, k, v, attention.prepared_mask(given, causal, q, k), scale)
    torch.testing.assert_close(actual.double(), expected, atol=1e-5, rtol=1e-5)


def attending(gain):
    def forward(m, x, mask):
        for _ in range(2):
            q, k, v = (part.unflatten(-1, (4, 16)).transpose(1, 2) for part in m.qkv(x).chunk(3, -1))
            mixed = F.scaled_dot_product_attention(q * gain, k, v, mask[:, None, None])
            x = x + mixed.transpose(1, 2).flatten(2)
        return x

    return Net(forward, qkv=nn.Linear(64, 192))


def test_the_pass_serves_other_masks_and_sizes(bf16_kernels, monkeypatch):
    monkeypatch.setattr(autotune, "clearly_quicker", lambda *_: True)
    model, x = attending(1), torch.randn(2, 64, 64)
    fast = optimize(model, (x, torch.ones(2, 64, dtype=torch.bool)), BF16_ONEDNN)
    assert fast.optimization.counts["attention_matmuls"] == 2
    for batch, length, seen in [(2, 64, 20), (2, 64, 0), (3, 80, 5), (4, 3, 2)]:
        assert_agrees(
            model, fast, torch.randn(batch, length, 64), (torch.arange(length) < seen).repeat(batch, 1)
        )
    assert fast.optimization.eager_calls == 0


def test_large_scores_stay_on_the_fused_kernel(bf16_kernels, monkeypatch):
    monkeypatch.setattr(autotune, "clearly_quicker", lambda *_: True)
    model, inputs = attending(100), (torch.randn(2, 64, 64), torch.ones(2, 64, dtype=torch.bool))
    fast = optimize(model, inputs, BF16_ONEDNN)
    assert "attention_matmuls" not in fast.optimization.counts
    assert "too large to round" in repr(fast.optimization)
    assert distance(model(*inputs), fast(*inputs)) < 0.3
