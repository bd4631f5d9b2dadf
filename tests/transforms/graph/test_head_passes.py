"""Rotary positions, grouped heads and repeated work: each fires on its pattern and on no near miss."""

import pytest
import torch
import torch.nn.functional as F
from helpers import BF16_GRAPH, GRAPH, ONEDNN, Net, assert_agrees, dispatched, needs_onednn
from torch import nn

from bf16lab import optimize

pytestmark = needs_onednn


def counts(forward, recipe=GRAPH, **parts):
    model, x = Net(forward, layer=nn.Linear(8, 32), **parts), torch.randn(2, 5, 8)
    fast = optimize(model, (x,), recipe)
    for inputs in (x, torch.randn(3, 7, 8)):
        assert_agrees(model, fast, inputs)
    assert not fast.optimization.fallbacks  # A failed proof would hide a wrong pass.
    return fast.optimization.counts


def heads(m, x):
    return m.layer(x).unflatten(-1, (4, 8)).transpose(1, 2)


TURNS = {
    "half turn": lambda q: torch.cat([-q[..., 4:], q[..., :4]], -1),
    "from the end": lambda q: torch.cat([-q[..., -4:], q[..., :-4]], 3),
    "the other way": lambda q: torch.cat([q[..., 4:], -q[..., :4]], -1),
    "uneven": lambda q: torch.cat([-q[..., 3:], q[..., :3]], -1),
    "interleaved": lambda q: torch.cat([-q[..., 1::2], q[..., ::2]], -1),
    "over heads": lambda q: torch.cat([-q[:, 2:], q[:, :2]], 1),
    "of another tensor": lambda q: torch.cat([-q.abs()[..., 4:], q[..., :4]], -1),
}


@pytest.mark.parametrize("recipe", [GRAPH, BF16_GRAPH], ids=lambda recipe: recipe.label)
@pytest.mark.parametrize("turn", TURNS)
def test_rotary(turn, recipe, bf16_kernels):
    def forward(m, x):
        q, angles = heads(m, x), torch.arange(x.shape[1])[:, None] * m.rates
        return q * angles.cos() + TURNS[turn](q) * angles.sin()

    assert ("rotary" in counts(forward, recipe, rates=torch.rand(8))) == (turn in list(TURNS)[:2])


@pytest.mark.parametrize("dim", [1, 2])
def test_heads_are_shared_only_where_neighbours_repeat(dim):
    def forward(m, x):
        q = heads(m, x)
        k, v = (
            half.unsqueeze(dim).expand(-1, 2, 2, -1, -1).reshape(q.shape) for half in (q[:, :2], q[:, 2:])
        )
        return F.scaled_dot_product_attention(q, k, v, is_causal=True)

    assert ("share_heads" in counts(forward)) == (dim == 2)


def test_repeated_work_runs_once():
    def forward(m, x):
        return m.layer(x.exp() * x) + m.layer(x.exp() + 1).sum()

    model, x = Net(forward, layer=nn.Linear(8, 8)), torch.randn(2, 8)
    fast = optimize(model, (x,), ONEDNN)
    assert_agrees(model, fast, x)
    assert len(dispatched(fast, x).named("aten.exp.")) == 1


def test_equal_numbers_of_other_types_are_not_repeats():
    assert "share_repeats" not in counts(lambda m, x: ((n := x.long()).add(1).abs(), n.add(1.0).abs()))


def test_two_outputs_never_share_memory_and_two_draws_differ():
    def forward(m, x):
        return x.exp()[0], x.exp().type_as(x), (torch.rand_like(x) - torch.rand_like(x)).abs().sum()

    x = torch.randn(2, 8)
    first, second, spread = optimize(Net(forward, unused=nn.Linear(1, 1)), (x,), GRAPH)(x)
    first.zero_()
    assert torch.equal(second, x.exp())
    assert spread > 0
