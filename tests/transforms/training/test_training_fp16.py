"""Under FP16, every route to a gradient gives the true one, however small or large it is."""

import copy

import pytest
import torch
import torch.nn.functional as F
from helpers import Net, distance, mlp
from torch import nn, optim
from torch.utils.checkpoint import checkpoint

from bf16lab import Recipe, enable_auto_mixed_precision, optimize_training

FP16 = Recipe(precision="fp16")


def converted(model, casting):
    if casting == "switch":
        enable_auto_mixed_precision(torch.float16)
        return model
    return optimize_training(model, optim.SGD(model.parameters()), Recipe(precision="fp16", casting=casting))[
        0
    ]


def by_backward(model, x, weight):
    model(x).square().mean().mul(weight).backward()
    return [x.grad, *(w.grad for w in model.parameters())]


def by_grad(model, x, weight):
    return torch.autograd.grad(model(x).square().mean() * weight, [x, *model.parameters()])


def by_a_given_gradient(model, x, weight):
    output = model(x)
    torch.autograd.backward([output], [output.detach() * weight], inputs=[model[0].weight])
    return [model[0].weight.grad]


def by_hooks(model, x, weight):
    seen = []
    model[0].weight.register_hook(seen.append)
    model[2].bias.register_post_accumulate_grad_hook(lambda bias: seen.append(bias.grad.clone()))
    model[1].register_full_backward_hook(lambda _, before, after: seen.extend([*before, *after]))
    by_backward(model, x, weight)
    return sorted(seen, key=lambda gradient: gradient.shape)


def by_a_feature(model, x, weight):
    seen = []
    model[0].register_forward_hook(lambda *call: seen.append(call[2]))
    model(x)
    seen[0].retain_grad()
    seen[0].square().mean().mul(weight).backward()
    return [seen[0].grad, model[0].weight.grad]


def by_a_penalty(model, x, weight):
    (slope,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
    return [slope, *torch.autograd.grad(slope.square().sum() * weight, [model[0].weight, model[2].weight])]


def by_a_checkpoint(model, x, weight):
    inner = checkpoint(model[0], x, use_reentrant=True)
    checkpoint(model[1:], inner, use_reentrant=False).square().mean().mul(weight).backward()
    return [w.grad for w in model.parameters()]


def by_a_transform(model, x, weight):
    return [torch.func.grad(lambda x: model(x).square().mean() * weight)(x)]


ROUTES = [
    *(by_backward, by_grad, by_a_given_gradient, by_hooks),
    *(by_a_feature, by_a_penalty, by_a_checkpoint, by_a_transform),
]


@pytest.mark.parametrize("weight", [1e-9, 1.0, 1e7])
@pytest.mark.parametrize("casting", ["precast", "autocast", "full", "switch"])
@pytest.mark.parametrize("route", ROUTES)
def test_every_route_gives_the_true_gradient(route, casting, weight):
    model, x = mlp(), torch.randn(8, 16)
    expected = route(copy.deepcopy(model).double(), x.double().requires_grad_(), weight)
    actual = route(converted(model, casting), x.requires_grad_(), weight)
    assert all(distance(*pair) < 0.005 for pair in zip(expected, actual, strict=True))


def masked(m, x):
    mask = torch.full((5, 5), -torch.inf, dtype=x.dtype).triu(1)
    return torch.baddbmm(mask, m.a(x), x.mT).softmax(-1) @ x


def shaped():
    return {
        "pixels": (nn.Conv2d(3, 2, 3), torch.rand(8, 3, 16, 16) * 255),
        "attention": (nn.TransformerEncoderLayer(8, 2, 16, dropout=0.0), torch.randn(5, 3, 8)),
        "mask": (Net(masked, a=nn.Linear(8, 8)), torch.randn(3, 5, 8)),
        "sdpa": (
            Net(lambda m, x: F.scaled_dot_product_attention(m.a(x), x, x, is_causal=True), a=nn.Linear(8, 8)),
            torch.randn(2, 2, 5, 8),
        ),
        "lstm": (Net(lambda m, x: m.a(x)[0], a=nn.LSTM(8, 8)).train(), torch.randn(5, 3, 8)),
        "einsum": (
            Net(lambda m, x: torch.einsum("bi,oi->bo", x, m.a.weight), a=nn.Linear(8, 8, False)),
            torch.randn(5, 8),
        ),
    }


@pytest.mark.parametrize("name", shaped())
def test_each_kind_of_product_is_scaled(name):
    def gradients(model, x):
        found = torch.autograd.grad(model(x).exp2().log1p().mean() * 1e-9, list(model.parameters()))
        return torch.cat([gradient.flatten() for gradient in found])

    model, x = shaped()[name]
    if name == "pixels":
        model.weight.data /= 100
    expected = gradients(copy.deepcopy(model).double(), x.double())
    assert distance(expected, gradients(converted(model, "precast"), x)) < 0.01


def test_a_second_derivative_sees_the_dropout_masks_of_the_forward():
    def gradients(model):
        torch.manual_seed(1)
        (slope,) = torch.autograd.grad(model(x).square().sum(), x, create_graph=True)
        return slope, *torch.autograd.grad(slope.square().sum() * 1e-9, model.a.in_proj_weight), torch.rand(3)

    model = Net(lambda m, x: m.a(x, x, x)[0], a=nn.MultiheadAttention(8, 2, dropout=0.5)).train()
    x = torch.randn(5, 3, 8, requires_grad=True)
    expected = gradients(model)
    assert all(
        distance(*pair) < 0.01 for pair in zip(expected, gradients(converted(model, "precast")), strict=True)
    )


@pytest.mark.parametrize("kind", [optim.LBFGS, optim.RMSprop, optim.SGD])
def test_an_overflow_under_a_closure_never_reaches_the_weights(kind):
    model, x = nn.Linear(64, 1), torch.zeros(4096, 64)
    x[:, 0] = 100  # The gradient of one weight sums all of these.
    optimizer = kind(model.parameters(), lr=1e-5)
    optimize_training(model, optimizer, FP16)

    def closure():
        optimizer.zero_grad()
        loss = model(x).square().mean()
        loss.backward()
        return loss

    before = closure()
    assert model.weight.grad.isnan().any()
    for _ in range(6):
        optimizer.step(closure)
        assert model.weight.isfinite().all()
    assert closure() < before


def test_a_closure_with_a_nan_loss_skips_the_step():
    model = mlp()
    optimizer, before = optim.LBFGS(model.parameters()), copy.deepcopy(model.state_dict())
    optimize_training(model, optimizer, FP16)

    def closure():
        optimizer.zero_grad()
        loss = model(torch.full((2, 16), torch.nan)).sum()
        loss.backward()
        return loss

    assert optimizer.step(closure).isnan()
    assert model.optimization.skipped_steps == 1
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
