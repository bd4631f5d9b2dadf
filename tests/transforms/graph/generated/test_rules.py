"""Every rule against FP64, with the example's sizes and then with free ones."""

import pytest
import torch
import torch.nn.functional as F
from generated_models import Function, assert_near, generated, in_fp64, in_pytorch, run_guarded
from guard_pages import needs_kernels
from torch import nn

pytestmark = needs_kernels


def pointwise():
    def forward(self, x, y):
        positive, mask = x.abs() + 0.5, (y > 0) & ~(x <= -1) | (x == y)
        return (
            torch.add(x, y, alpha=2)
            - torch.sub(y, 3)
            + (1 - x) / positive
            + torch.addcmul(x, y, self.gain, value=3),
            positive**2
            + positive**3
            + positive**0.5
            + positive**-0.5
            + positive**-1
            + positive**-2
            + x.square(),
            x.clamp(-1, 0.5)
            + x.clamp(min=0)
            + x.clamp_max(0.1)
            + x.clamp(y, None)
            + F.hardtanh(x)
            + F.relu6(9 * x),
            F.leaky_relu(x, 0.2)
            + F.elu(x, 0.7)
            + F.softplus(x, 2, 1)
            + F.gelu(x)
            + F.gelu(y, approximate="tanh"),
            torch.where(mask, x, 2.0) + x.masked_fill(mask, -3) + mask.float() * x.shape[1],
            mask,
            x.transpose(0, 2).clone().exp(),
        )

    return Function(forward, gain=torch.randn(19)), lambda batch, size: (
        torch.randn(batch, size, 19),
        torch.randn(size, 1),
    )


def moves():
    def forward(self, x):
        x = x * 2
        first, second = x.chunk(2, -1)
        return (
            x.permute(2, 0, 1).reshape(12, -1)[1:, ::2],
            x[:, -1] + x[:, 0] + x[1, 1] + x[:, -2:].narrow(1, -1, 1).squeeze(1),
            torch.cat([first, -second, x[..., 3:4].expand(-1, -1, 2)], -1).flatten(1),
            torch.stack(x.unbind(2)[:3], -1) + torch.stack(x.split([3, 3, 6], 2)[:2], 0).sum(0),
            F.pad(x, (2, 1, 0, 3), value=0.5).mT.contiguous(),
            F.interpolate(x.unflatten(2, (3, 4)), scale_factor=(2, 3)),
            x[:, 1:] - x[:, :-1] + self.positions[: x.shape[1] - 1],
        )

    return Function(forward, positions=torch.randn(40, 12)), lambda batch, size: (
        torch.randn(batch, size, 12),
    )


def reductions():
    def forward(self, x):
        last = x.permute(0, 2, 3, 1).contiguous()
        return (
            self.layer(x) + self.rms(x) + F.layer_norm(x, x.shape[-2:]),
            self.group(x) + self.batch(x) + x.softmax(1) + x.log_softmax(2),
            x.mean((2, 3)) + x.sum((-1, 2)) + last.amax((1, 2)),
            x * (x.pow(2).mean(-1, keepdim=True) + 1e-6).rsqrt() + x.mean(0) + x[..., :1].softmax(-1),
            F.max_pool2d(x, 3, 2, 1) + F.avg_pool2d(x, 3, 2, 1, count_include_pad=False),
            F.adaptive_avg_pool2d(x, (2, 3)),
            F.max_pool1d(x[:, :, 0], 2) + F.avg_pool1d(x[:, :, 1], 2) + F.adaptive_avg_pool1d(x[..., 0], 1),
        )

    model = Function(
        forward,
        layer=nn.LayerNorm(21),
        rms=nn.RMSNorm(21, 1e-5),
        group=nn.GroupNorm(2, 6),
        batch=nn.BatchNorm2d(6),
    )
    for tensor in (*model.parameters(), model.batch.running_mean, model.batch.running_var):
        tensor.data.uniform_(0.5, 2)
    return model, lambda batch, size: (torch.randn(batch, 6, size, 21) + 1,)


def convs():
    def forward(self, x):
        y = self.stem(x).relu()
        line = self.line(y[:, :, 0])
        return (
            self.patches(x),
            self.shortcut(y),
            (self.depthwise(y) + y).relu(),
            self.up(y),
            self.spread(line),
        )

    model = Function(
        forward,
        stem=nn.Conv2d(3, 18, 3, padding=1),
        patches=nn.Conv2d(3, 5, (2, 3), (2, 3)),
        shortcut=nn.Conv2d(18, 7, 1, 2, bias=False),
        depthwise=nn.Conv2d(18, 18, 3, padding=2, dilation=2, groups=18),
        up=nn.ConvTranspose2d(18, 4, (4, 3), 2, (1, 2), (0, 1), groups=2),
        line=nn.Conv1d(18, 6, 3, 2, 1),
        spread=nn.ConvTranspose1d(6, 3, 3, padding=1, dilation=2),
    )
    return model, lambda batch, size: (torch.randn(batch, 3, size, size + 4),)


def products():
    def forward(self, x, y):
        heads = self.project(x).unflatten(-1, (2, 5)).transpose(1, 2)
        return (
            x @ y.mT + torch.baddbmm(x[..., :1], x, y.mT, beta=0.5, alpha=2),
            torch.einsum("bid,bjd->jbi", x, y),
            x @ y[0, 0] + y[1, 1] @ x.mT + F.linear(x, y[0], y[0, :, 0])[..., 0],
            F.scaled_dot_product_attention(heads, heads, heads, is_causal=True),
            F.scaled_dot_product_attention(x, y[:1], y[:1], x[..., :1] + y[:, None, :, 0]),
            self.project(x.transpose(0, 1)),
        )

    return Function(forward, project=nn.Linear(9, 10)), lambda batch, size: (
        torch.randn(batch, size, 9),
        torch.randn(batch, size, 9),
    )


def lookups():
    def forward(self, dense, ids, words, offsets):
        features = torch.stack([dense, *(table(ids[:, index]) for index, table in enumerate(self.tables))], 1)
        rows, columns = torch.tril_indices(3, 3, -1)
        pairs = torch.bmm(features, features.transpose(1, 2))[:, rows, columns]
        bags = [bag(words[index], offsets) for index, bag in enumerate(self.bags)]
        return (
            self.top(torch.cat([dense, pairs], 1)),
            self.tables[0](words),
            torch.stack(bags[:2], 1),
            bags[2],
        )

    model = Function(
        forward,
        tables=nn.ModuleList(nn.Embedding(rows, 10) for rows in (7, 9)),
        bags=nn.ModuleList(nn.EmbeddingBag(7, 3, mode=mode) for mode in ("sum", "sum", "mean")),
        top=nn.Linear(13, 4),
    )
    return model, lambda batch, size: (
        torch.randn(batch + 1, 10),
        torch.randint(7, (batch + 1, 2)),
        torch.randint(7, (3, size)),
        torch.tensor([0, 2, 2]),
    )


@pytest.mark.parametrize("make", [pointwise, moves, reductions, convs, products, lookups])
def test_in_fp32_one_program_serves_other_sizes(make):
    model, inputs = make()
    fast = generated(model, inputs(2, 5))
    for batch, size in ((2, 5), (3, 9), (5, 17), (4, 7)):
        given = inputs(batch, size)
        assert_near(fast(*given), in_fp64(model, given), 1e-5)
    assert (fast.optimization.graphs, fast.optimization.eager_calls) == (2, 0)
    assert in_pytorch(fast) == []
    assert_near(run_guarded(fast, given), in_fp64(model, given), 1e-5)


@pytest.mark.parametrize("make", [moves, reductions, convs, products, lookups])
def test_in_bf16(make):
    model, inputs = make()
    given = inputs(3, 6)
    fast = generated(model, given, "bf16", casting="full")
    assert in_pytorch(fast) == []
    assert_near(run_guarded(fast, given, at_end=False), in_fp64(model, given), 0.02)
