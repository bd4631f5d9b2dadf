"""Seeded random graphs against FP64, with guard pages around every buffer."""

import random
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from generated_models import Function, assert_near, generated, in_fp64, run_guarded
from guard_pages import needs_kernels
from torch import nn

pytestmark = needs_kernels
PLAIN = [
    lambda x, _: F.gelu(x) * 1.5,
    lambda x, _: x.relu() + 0.1,
    lambda x, _: x * x.sigmoid(),
    lambda x, _: x.transpose(1, 3),
    lambda x, _: x.permute(0, 2, 3, 1).contiguous(),
    lambda x, _: x.flatten(2).unsqueeze(2),
    lambda x, _: x.reshape(x.shape[0], x.shape[3], x.shape[1], x.shape[2]),
    lambda x, _: x[:, :, ::2, -5:],
    lambda x, _: F.pad(x, (1, 0, 0, 2)),
    lambda x, _: x.cumsum(2) / x.shape[2],  # No kernel does this.
    lambda x, _: x + x.mean(-1, keepdim=True),
    lambda x, _: x * x.mean((2, 3), keepdim=True).exp().clamp(max=2),
    lambda x, _: x * (x.square().mean(1, keepdim=True) + 1).rsqrt(),
    lambda x, _: x.softmax(-1) + x.amax(2, keepdim=True),
    lambda x, _: F.layer_norm(x, x.shape[-1:], eps=0.5) + 1,
    lambda x, _: F.max_pool2d(x, 3, 2, 1),
    lambda x, _: (x @ x.mT / x.shape[3]).tanh() @ x / x.shape[2],
    lambda x, _: F.scaled_dot_product_attention(x, x.tanh(), x, is_causal=True),
    lambda x, earlier: x + earlier,
    lambda x, earlier: torch.where(earlier > 100, earlier, x) * earlier.cos(),
    lambda x, earlier: torch.cat([earlier, x], 1),
    lambda x, earlier: torch.cat([x, earlier.tanh()], 3),
]


def random_layer(chance, shape):
    if chance.random() < 0.5:
        return nn.Linear(shape[3], chance.choice([1, 5, 16, 33]))
    groups = chance.choice([1, 1, shape[1]])
    columns = groups * chance.choice([1, 2] if groups > 1 else [3, 17])
    size, stride = chance.choice([1, 3]), chance.choice([1, 2])
    return nn.Conv2d(shape[1], columns, size, stride, size // 2, groups=groups)


def evaluate(plan, model, x):
    values = [x]
    for step, source, earlier in plan:
        arguments = values[source], values[earlier]
        values.append(model.layers[step](arguments[0]) if isinstance(step, int) else step(*arguments))
    return values


def random_model(seed):
    chance, plan = random.Random(seed), []
    x = torch.randn(*(chance.choice([1, 2, 3, 7, 18]) for _ in range(4)))
    model = Function(partial(evaluate, plan), layers=nn.ModuleList())
    while len(plan) < 14:
        values = model(x)
        source = chance.choice([len(plan)] * 3 + [chance.randint(0, len(plan))])
        shape = values[source].shape
        earlier = chance.choice([index for index, value in enumerate(values) if value.shape == shape])
        if shape.numel() > 50_000 or shape[2] > 200:
            plan.append((lambda x, _: x[:3, :9, :9, :20], source, earlier))
        elif chance.random() < 0.3:
            model.layers.append(random_layer(chance, shape).eval())
            plan.append((len(model.layers) - 1, source, earlier))
        else:
            plan.append((chance.choice(PLAIN), source, earlier))
    returned = {14, *chance.sample(range(1, 14), 2)}
    model.function = lambda model, x: [
        value for index, value in enumerate(evaluate(plan, model, x)) if index in returned
    ]
    return model, (x,)


@pytest.mark.parametrize("seed", range(10))
def test_a_random_graph(seed):
    torch.manual_seed(seed)
    model, inputs = random_model(seed)
    precision, tolerance = ("bf16", 0.03) if seed % 3 == 0 else ("fp32", 2e-5)
    fast = generated(model, inputs, precision)
    outputs = fast(*inputs)
    assert_near(outputs, in_fp64(model, inputs), tolerance)
    # Buffers that share the arena give the same bits as buffers of their own.
    assert all(map(torch.equal, outputs, run_guarded(fast, inputs, at_end=seed % 2)))
    assert fast.optimization.eager_calls == 0
