"""Programs written for IPEX 1.1, with only the import changed."""

import copy
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from helpers import Net, dispatched, distance, images, mlp, scripted
from torch import nn
from torch.utils.checkpoint import checkpoint

import bf16lab as ipex
from bf16lab import Recipe, Workload

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit.*")


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm, self.head = nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.Linear(144, 5)
        self.table, self.gain = nn.Embedding(2, 5), 1.0
        self.norm.running_var.uniform_(0.5, 2)

    def forward(self, x):
        x = self.norm(self.conv(x)).relu_()
        return self.head(x.view(x.size(0), -1)) * self.gain + self.table.weight[0] / 10


class WritesThroughView(Model):
    def forward(self, x):
        x = self.conv(x)
        x.view(-1).mul_(3)
        return self.head(x.flatten(1))


class Counting(Model):
    def forward(self, x):
        self.gain += 1.0
        return self.conv(x) * self.gain


@pytest.fixture(autouse=True)
def _enabled():
    ipex.enable_auto_mixed_precision(mixed_dtype=torch.bfloat16)
    yield
    ipex.enable_auto_mixed_precision(mixed_dtype=None)


def in_fp32(model, x):
    ipex.enable_auto_mixed_precision(None)
    output = model(x)
    ipex.enable_auto_mixed_precision(torch.bfloat16)
    return output


@pytest.mark.parametrize("script", [False, True])
@pytest.mark.parametrize("gradients", [False, True])
def test_inference(script, gradients):
    plain, x = Model().to(ipex.DEVICE).eval(), images().to(ipex.DEVICE)
    model = scripted(plain) if script else plain
    expected = in_fp32(plain, x)
    with torch.set_grad_enabled(gradients):
        outputs = [model(x) for _ in range(3)]
        log = dispatched(model, x)
    assert all(y.dtype == torch.float32 and 1e-4 < distance(expected, y) < 0.02 for y in outputs)
    assert log.matmul_dtypes == [torch.bfloat16] * 2
    assert any(t.is_contiguous(memory_format=torch.channels_last) for t in log.named("convolution")[0][:2])
    assert bool(log.named("batch_norm")) != script
    if gradients:
        ours, theirs = (torch.autograd.grad(y.sum(), plain.head.weight)[0] for y in (outputs[0], expected))
        assert distance(theirs, ours) < 0.02


@pytest.mark.parametrize("script", [False, True])
def test_every_change_is_seen_by_the_next_call(script):
    plain, x = Model().eval(), images()
    model = scripted(copy.deepcopy(plain)) if script else copy.deepcopy(plain)
    changes = [
        lambda m: m.conv.weight.data[0].mul_(4),
        lambda m: m.norm.running_mean.add_(0.5),
        lambda m: m.table.weight.data.add_(30),
        lambda m: setattr(m, "gain", 9.0),
        lambda m: m.train(),
    ]
    expected = []
    for change in changes:
        change(plain)
        expected.append(in_fp32(plain, x))
    for change, wanted in zip(changes, expected, strict=True):
        before = model(x)
        change(model)
        assert distance(wanted, model(x)) < 0.02 < distance(wanted, before)


@pytest.mark.parametrize("script", [False, True])
@pytest.mark.parametrize("kind", [WritesThroughView, Counting])
def test_awkward_models(kind, script):
    plain, x = kind().eval(), images()
    model = scripted(copy.deepcopy(plain)) if script else copy.deepcopy(plain)
    for expected in [in_fp32(plain, x) for _ in range(3)]:
        assert distance(expected, output := model(x)) < 0.02
        assert output.is_contiguous()
    assert model.gain == plain.gain


@pytest.mark.parametrize("script", [False, True])
def test_a_plain_sgd_loop_follows_fp32(script):
    def train(model):
        optimizer, losses = torch.optim.SGD(model.parameters(), lr=0.02), []
        for _ in range(10):
            optimizer.zero_grad()
            loss = nn.CrossEntropyLoss()(model(x), labels)
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
        return losses

    model, x, labels = Model(), images(4), torch.arange(4)
    ours = train(scripted(copy.deepcopy(model)) if script else copy.deepcopy(model))
    ipex.enable_auto_mixed_precision(None)
    theirs = train(model)
    assert ours != theirs
    assert ours == pytest.approx(theirs, rel=0.05)
    assert ours[-1] < ours[0] / 3


def test_other_threads_checkpoints_and_code_outside_modules():
    model = Net(lambda m, x: checkpoint(m.body, x, use_reentrant=False), body=mlp())
    x = torch.randn(2, 16)
    with ThreadPoolExecutor(1) as pool:
        log = pool.submit(dispatched, lambda: model(x).sum().backward()).result()
    assert set(log.matmul_dtypes) == {torch.bfloat16}
    assert (x @ x.T).dtype == torch.float32
    assert mlp().bfloat16()(x.bfloat16()).dtype == torch.bfloat16


@pytest.mark.parametrize("script", [False, True])
def test_off_leaves_no_trace_even_after_an_interrupt(script):
    def interrupted(module, x):
        raise KeyboardInterrupt

    plain, x = Model().eval(), images()
    other, expected = scripted(plain) if script else copy.deepcopy(plain), in_fp32(plain, x)
    ipex.enable_auto_mixed_precision(torch.float16)
    other(x), plain(x)
    with pytest.raises(KeyboardInterrupt):
        Net(interrupted)(x)
    assert not torch.is_autocast_enabled("cpu")
    ipex.enable_auto_mixed_precision(None)
    assert nn.Module.__call__ is nn.Module._wrapped_call_impl
    assert torch.equal(plain(x), expected)
    assert torch.equal(other(x), expected)
    with pytest.raises(ValueError, match="mixed_dtype"):
        ipex.enable_auto_mixed_precision("bf16")


def test_it_never_leaks_into_a_baseline():
    model, x = Model().eval(), images()
    for recipe in (Recipe(), Recipe(fusion="graph")):
        fast = ipex.optimize(model, (x,), recipe)
        assert distance(in_fp32(model, images(3).fill_(1)), fast(images(3).fill_(1))) < 1e-5
    model.unsendable = ThreadPoolExecutor(1)
    study = ipex.compare(Workload(model, x), Recipe(precision="bf16"), time_limit=0.01)
    assert "in this process" in study.summary["notes"][0]
    assert study.summary["error"][1] > 1e-4
    assert "bf16" not in set(study.ops.query("recipe == 'fp32'")["dtype"])
