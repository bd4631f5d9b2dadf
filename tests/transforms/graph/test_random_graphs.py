"""Seeded random networks, with branches, shared layers and in-place writes, checked against FP64."""

import copy
import os
import random
from dataclasses import replace
from itertools import product

import pytest
import torch
import torch.nn.functional as F
from helpers import BF16_GRAPH, GRAPH, Net, distance
from torch import nn

from bf16lab import optimize

WIDTH = 6
SEEDS = range(int(os.environ.get("BF16LAB_SEEDS", "25")))

STEPS = [
    *[lambda m, a, b, n: m.convs[n](a)] * 4,
    *[lambda m, a, b, n: m.norms[n](m.convs[n](a))] * 2,
    lambda m, a, b, n: m.norms[n](a),
    lambda m, a, b, n: m.linears[n](a.permute(0, 2, 3, 1)).permute(0, 3, 1, 2),
    lambda m, a, b, n: (
        m.linears[n](t := a.movedim(1, -1)) + F.gelu(m.linears[n - 1](t)) * m.linears[n - 2](t)
    ).movedim(-1, 1),
    lambda m, a, b, n: (m.convs[n](a) + b).relu(),
    lambda m, a, b, n: b + m.convs[n](a),
    lambda m, a, b, n: m.convs[n](a).add_(b).relu_(),
    lambda m, a, b, n: torch.add(m.convs[n](a), b, alpha=0.5),
    lambda m, a, b, n: a + b.mean((2, 3), keepdim=True),
    lambda m, a, b, n: (F.relu, F.silu, F.hardswish, torch.tanh)[n](a),
    lambda m, a, b, n: a.relu_(),
    lambda m, a, b, n: a.add_(b * 0.5),
    lambda m, a, b, n: a[:, :3].mul_(-1) is None or a,
    lambda m, a, b, n: a[:],
    lambda m, a, b, n: F.interpolate(m.strided[n](a), a.shape[2:]) + b,
    lambda m, a, b, n: m.convs[n](a.transpose(2, 3)).transpose(2, 3),
    lambda m, a, b, n: (m.convs[n](a).double() + b.double()).to(a.dtype),
    lambda m, a, b, n: m.convs[n](a) + torch.arange(a.shape[3]) % 2,
    lambda m, a, b, n: a * m.linears[n].weight[0].view(-1, 1, 1),
    lambda m, a, b, n: F.dropout(a, training=False),
    lambda m, a, b, n: torch.cat([a[:, :2], b[:, 2:]], 1),
    lambda m, a, b, n: a.contiguous().view(a.shape[0], -1).flip(1).view(a.shape) * 1,
    lambda m, a, b, n: a * m.scale.exp().view(1, -1, 1, 1),
]


def network(rng):
    plan = [
        (rng.choice(STEPS), rng.randrange(1, 3), rng.random(), rng.randrange(4))
        for _ in range(rng.randint(4, 12))
    ]
    extra = rng.random()

    def forward(m, x):
        values = [m.convs[0](x), m.convs[1](x)]
        for step, back, other, number in plan:
            result = step(m, values[-back], values[int(other * len(values))], number)
            values.append(result if isinstance(result, torch.Tensor) else values[-back])
        return values[-1], values[int(extra * len(values))]

    def conv():
        size, groups = rng.choice([1, 3]), rng.choice([1, 1, 2, WIDTH])
        return nn.Conv2d(WIDTH, WIDTH, size, padding=size // 2, groups=groups, bias=rng.random() < 0.5)

    parts = {
        "convs": conv,
        "strided": lambda: nn.Conv2d(
            WIDTH, WIDTH, 3, rng.choice([2, (1, 3)]), 2, rng.choice([1, 2]), rng.choice([1, 3])
        ),
        "norms": lambda: nn.BatchNorm2d(WIDTH),
        "linears": lambda: nn.Linear(WIDTH, WIDTH),
    }
    return Net(
        forward,
        scale=torch.rand(WIDTH),
        **{k: nn.ModuleList(make() for _ in range(4)) for k, make in parts.items()},
    )


@pytest.mark.parametrize(("seed", "kernels"), [*product(SEEDS, ["onednn"]), *product(SEEDS[::4], ["auto"])])
def test_every_pass_keeps_the_result(seed, kernels, bf16_kernels):
    rng = random.Random(seed)
    model = network(rng)
    exact = copy.deepcopy(model).double()
    shapes = [(rng.randint(1, 3), WIDTH, rng.randint(1, 7), 5), (4, WIDTH, 3, rng.randint(2, 9))]
    low = replace(BF16_GRAPH, casting=rng.choice(["precast", "autocast", "full"]))
    low = replace(
        low,
        layout=rng.choice(["native", "channels_last"]),
        keep_fp32=rng.sample(["convs.1", "norms"], rng.randrange(2)),
    )
    for recipe, tolerance in [(GRAPH, 1e-5), (low, 0.04)]:
        fast = optimize(model, (torch.randn(shapes[0]),), replace(recipe, kernels=kernels))
        for shape in shapes:
            x = torch.randn(shape)
            for expected, actual in zip(exact(x.double()), fast(x), strict=True):
                assert distance(expected + 0.01, actual + 0.01) < tolerance
        # A proof that failed would hide a wrong pass behind the eager fallback.
        assert not fast.optimization.fallbacks
