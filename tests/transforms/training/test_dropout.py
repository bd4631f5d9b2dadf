"""The quick dropout of BF16 training, alone and inside attention."""

import pytest
import torch
import torch.nn.functional as F
from helpers import Net, dispatched, distance
from torch import nn
from torch.utils.checkpoint import checkpoint

from bf16lab import optimize_training

pytestmark = pytest.mark.filterwarnings("ignore:BF16 is emulated")


def trained(function):
    model = Net(function, drop=nn.Dropout(0.3), unused=nn.Linear(1, 1)).train()
    return optimize_training(model, torch.optim.SGD(model.parameters(), lr=0.1))[0]


@pytest.mark.parametrize("p", [0.01, 0.1, 0.5, 0.9])
def test_elements_are_dropped_independently_and_the_mean_is_kept(p):
    model, x = trained(lambda m, x: F.dropout(x, p)), torch.ones(1001, 999, requires_grad=True)
    assert not dispatched(model, x).named("bernoulli")
    output = model(x)
    output.sum().backward()
    dropped = (output == 0).flatten().double()
    assert dropped.mean() == pytest.approx(p, abs=5 * (p * (1 - p) / x.numel()) ** 0.5)
    assert output.max().item() == pytest.approx(1 / (1 - p), rel=1e-4)
    for lag in range(1, 5):
        assert abs(torch.corrcoef(torch.stack([dropped[lag:], dropped[:-lag]]))[0, 1]) < 0.005
    assert torch.equal(x.grad, output)
    assert not torch.equal(model(x), output)


def test_a_seed_repeats_the_mask_and_eval_has_none():
    model, x = trained(lambda m, x: m.drop(x)), torch.randn(300, 300)
    first, second = (torch.manual_seed(1) and model(x) for _ in range(2))
    assert torch.equal(first, second)
    assert torch.equal(model.eval()(x), x)


@pytest.mark.parametrize("reentrant", [True, False])
@pytest.mark.parametrize("as_module", [True, False])
def test_a_checkpoint_gets_the_same_mask_twice(reentrant, as_module):
    model = trained(lambda m, x: checkpoint(m.drop if as_module else F.dropout, x, use_reentrant=reentrant))
    x = torch.ones(300, 300, requires_grad=True)
    output = model(x)
    output.sum().backward()
    assert torch.equal(x.grad, output)


@pytest.mark.parametrize(
    "options", [{}, {"is_causal": True, "scale": 0.1}, {"attn_mask": torch.arange(64) < 40}]
)
def test_attention_drops_the_true_shares(options):
    """With the identity as values, the output is the shares themselves, and shows the mask."""
    model = trained(lambda m, *qkv: F.scaled_dot_product_attention(*qkv, dropout_p=0.25, **options))
    q, k = (torch.randn(2, 4, 64, 16, requires_grad=True) for _ in range(2))
    v, weights = torch.eye(64).expand(2, 4, 64, 64), torch.randn(2, 4, 64, 64)
    output = model(q, k, v)
    wide = {name: value[None] if name == "attn_mask" else value for name, value in options.items()}
    shares = F.scaled_dot_product_attention(q.double(), k.double(), v.double(), **wide)
    assert (output == 0)[shares > 0].double().mean() == pytest.approx(0.25, abs=0.02)
    expected = shares * (output != 0) / 0.75
    assert distance(expected, output) < 0.005
    gradients = [torch.autograd.grad((result * weights).sum(), (q, k)) for result in (expected, output)]
    assert max(map(distance, *gradients)) < 0.01
