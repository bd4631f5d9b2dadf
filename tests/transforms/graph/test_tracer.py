"""A traced graph writes to nothing, and still gives what the in-place code gives."""

import random
from dataclasses import replace

import pytest
import torch
from helpers import GRAPH, Net, assert_agrees
from torch import nn

from bf16lab import optimize

VIEWS = [
    lambda t: t[1:] if len(t) > 1 else t,
    lambda t: t[..., ::2],
    lambda t: t[0] if t.ndim > 1 else t,
    lambda t: t.transpose(0, -1),
    lambda t: t.flatten(),
    lambda t: t.reshape(1, -1),
    lambda t: t.chunk(2, -1)[-1],
    lambda t: t.narrow(-1, 0, 1),
    lambda t: t.diagonal() if t.ndim > 1 else t,
    lambda t: t.movedim(0, -1),
    lambda t: t.float()[:],
    lambda t: t.contiguous(),
    lambda t: t.detach(),
    lambda t: t.data,
    lambda t: t * 1,
]
WRITES = [
    lambda t: t.mul_(1.5),
    lambda t: t.pow_(2).clamp_(max=2),
    lambda t: t.add_(t.mean()),
    lambda t: t.copy_(t.sum()).tanh_(),
    lambda t: t.masked_fill_(t > 0.2, -1),
    lambda t: t.fill_(0.5),
    lambda t: t.__setitem__(0, 0.25),
    lambda t: t.__setitem__(t < 0, 0.75),
    lambda t: t.unsqueeze_(0).neg_(),
    lambda t: t.__isub__(torch.tensor(0.5, dtype=torch.float64)),
]


@pytest.mark.parametrize("seed", range(30))
def test_random_views_and_writes(seed):
    rng = random.Random(seed)
    steps = [(rng.choice(rng.choice([VIEWS, VIEWS, WRITES])), rng.random()) for _ in range(14)]

    def forward(m, x):
        tensors = [m.layer(x)]
        for step, which in steps:
            result = step(tensors[int(which * len(tensors))])
            if step in VIEWS:
                tensors.append(result)
        return [tensor + 3 for tensor in tensors]

    model = Net(forward, layer=nn.Linear(4, 6))
    fast = optimize(model, (torch.randn(4, 3, 4),), replace(GRAPH, kernels="onednn" if seed % 6 else "auto"))
    for batch in (4, 7, 9):
        assert_agrees(model, fast, torch.randn(batch, 3, 4))
    assert not fast.optimization.fallbacks


def _fills_a_literal(m, x):
    weights = torch.tensor([1.0, 2.0, 3.0, 4.0])
    weights[0] += x.sum()
    return m.layer(x) * weights


@pytest.mark.parametrize(
    "forward",
    [
        _fills_a_literal,
        lambda m, x: m.layer(x[x[:, 0] > 0]),
        lambda m, x: m.layer(x[x[:, 0] > 0]).sum(0) / (x > 0).nonzero().shape[0],
        lambda m, x: m.layer(x) * x.max().item(),
        lambda m, x: (m.layer(x) / len(x) ** 0.5, x.shape[0] // 2),
        lambda m, x: m.layer(x) * x.shape[0] ** -0.5,
        lambda m, x: m.layer(x) if (m.layer.weight * 2).sum() != 0 else x,
    ],
)
def test_sizes_and_numbers_that_are_computed(forward):
    model = Net(forward, layer=nn.Linear(4, 4))
    fast = optimize(model, (torch.randn(8, 4),), GRAPH)
    for batch in (8, 8, 11, 14):
        assert_agrees(model, fast, torch.randn(batch, 4))
    assert not fast.optimization.fallbacks


def _write_that_depends_on_layout(m, x):
    y = x * 2
    y.reshape(-1).zero_()
    return m.layer(y)


@pytest.mark.parametrize("forward", [_write_that_depends_on_layout, lambda m, x: m.layer(x) * x.stride(0)])
@pytest.mark.parametrize("transposed_first", [False, True])
def test_code_that_minds_the_layout_of_its_input(forward, transposed_first):
    model, inputs = Net(forward, layer=nn.Linear(4, 4)), [torch.randn(3, 4), torch.randn(4, 3).T]
    fast = optimize(model, (inputs[transposed_first],), GRAPH)
    for x in inputs:
        assert_agrees(model, fast, x)


def test_a_failure_that_the_model_catches_does_not_choose_its_branch():
    def forward(m, x):
        try:
            return m.layer(x) * (2 if x.numpy().max() > 5 else 1)
        except RuntimeError:
            return m.layer(x)

    model = Net(forward, layer=nn.Linear(4, 4))
    assert_agrees(model, optimize(model, (torch.rand(3, 4),), GRAPH), torch.rand(3, 4) + 9)


def test_an_output_that_closes_over_a_tensor_is_made_anew_on_each_call():
    model = Net(lambda m, x: (lambda y: lambda: y)(m.layer(x)), layer=nn.Linear(4, 4))
    fast, x = optimize(model, (torch.randn(3, 4),), GRAPH), torch.randn(3, 4)
    torch.testing.assert_close(fast(x)(), model(x)())


def test_a_check_that_compilers_skip_keeps_the_graph_and_is_still_made():
    def forward(m, x):
        y = m.layer(x)
        if not torch.compiler.is_compiling() and (y > 100).any():
            return y.clamp(max=100)
        return y

    model = Net(forward, layer=nn.Linear(4, 4))
    fast = optimize(model, (torch.randn(3, 4),), GRAPH)
    assert_agrees(model, fast, torch.randn(3, 4))
    assert_agrees(model, fast, torch.randn(3, 4) * 1e4)
    assert (fast.optimization.graph_calls, fast.optimization.eager_calls) == (1, 1)


def _named_block(m, x):
    with torch.profiler.record_function("block"):
        return m.layer(x)


@pytest.mark.parametrize(
    "forward",
    [
        _named_block,
        torch.autocast("cpu", enabled=False)(lambda m, x: m.layer(x.float())),
        lambda m, x: (m.layer(x), x.shape),
        lambda m, x: m.layer(x) * m.layer.bias.tolist()[0],
        lambda m, x: m.layer(x) * {"9": 3}.get(f"{x.shape[0]}", 1),
        lambda m, x: m.layer(x) * (3 if isinstance(x.shape[0], int) and x.shape[0] > 6 else 1),
    ],
)
def test_ordinary_python_keeps_its_graph_at_every_size(forward):
    model = Net(forward, layer=nn.Linear(4, 4))
    fast = optimize(model, (torch.randn(3, 4),), GRAPH)
    for batch in (3, 5, 9):
        assert_agrees(model, fast, torch.randn(batch, 4))
    assert not fast.optimization.fallbacks
