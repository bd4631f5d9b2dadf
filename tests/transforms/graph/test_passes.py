"""Each pass fires where it should, is left where it must be, and keeps the result."""

import math
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from helpers import (
    BF16_ONEDNN,
    ONEDNN,
    Net,
    assert_agrees,
    cnn,
    dispatched,
    each_recipe,
    images,
    mlp,
    needs_onednn,
)
from torch import nn

from bf16lab import Recipe, optimize
from bf16lab.core import _onednn
from bf16lab.core.recipe import PASS_NAMES
from bf16lab.transforms.graph.backends.onednn import autotune, epilogues
from bf16lab.workloads.dlrm import DLRM

pytestmark = needs_onednn


@pytest.fixture(
    params=[ONEDNN, BF16_ONEDNN, replace(BF16_ONEDNN, casting="full")], ids=lambda recipe: recipe.label
)
def fused(request, bf16_kernels):
    def build(model, *args):
        fast = optimize(model, args, request.param)
        assert_agrees(model, fast, *args)
        assert_agrees(model, fast, *(torch.cat([arg, arg.flip(0)]) for arg in args))
        assert fast.optimization.eager_calls == 0
        return fast.optimization

    build.recipe = request.param
    return build


def test_a_residual_block(fused):
    report = fused(cnn(), images())
    assert report.counts == {
        "fold_batch_norm": 2,
        "conv_activation": 2,
        "conv_add": 1,
        "channels_last": 2,
        "prepack_weights": 3,
    }
    assert ("conv_add", "conv2") in report.passes


def test_what_is_reported_is_what_runs():
    x = images()
    names = [name for name, _ in dispatched(optimize(cnn(), (x,), ONEDNN), x).calls]
    assert sum("mkldnn._convolution_pointwise" in name for name in names) == 2
    assert not [
        name for name in names if any(word in name for word in ("batch_norm", "relu", "add", "aten.conv"))
    ]


ACTIVATIONS = {
    **{
        kind.__name__: kind()
        for kind in (nn.ReLU, nn.ReLU6, nn.GELU, nn.SiLU, nn.Tanh, nn.Sigmoid, nn.Hardswish, nn.Hardsigmoid)
    },
    "leaky": nn.LeakyReLU(0.3, inplace=True),
    "hardtanh": nn.Hardtanh(-0.2, 0.4),
    "gelu-tanh": nn.GELU("tanh"),
    "spelled-tanh": Net(
        lambda m, x: 0.5 * x * (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))
    ),
    "spelled-erf": Net(lambda m, x: x * 0.5 * (1 + torch.erf(x / math.sqrt(2)))),
    "spelled-swish": Net(lambda m, x: x * x.sigmoid()),
}


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_activations(fused, name):
    model = nn.Sequential(nn.Conv2d(3, 8, 3), ACTIVATIONS[name], nn.Linear(6, 8), ACTIVATIONS[name]).eval()
    counts = fused(model, images() * 3).counts
    assert (counts["conv_activation"], counts["linear_activation"]) == (1, 1)


def test_a_curve_that_only_resembles_gelu_is_left(fused):
    model = nn.Sequential(nn.Linear(8, 8), Net(lambda m, x: x * torch.sigmoid(1.702 * x)))
    assert "linear_activation" not in fused(model, torch.randn(3, 8)).counts


@pytest.mark.parametrize(
    ("layer", "norm", "shape"),
    [
        (lambda: nn.Conv2d(4, 8, 3, groups=2, dilation=2, padding="same"), nn.BatchNorm2d, (2, 4, 7, 7)),
        (lambda: nn.Conv2d(4, 8, 3, padding=1, padding_mode="reflect"), nn.BatchNorm2d, (2, 4, 7, 7)),
        (lambda: nn.ConvTranspose2d(4, 8, 3, stride=2, groups=2, bias=False), nn.BatchNorm2d, (2, 4, 5, 5)),
        (lambda: nn.ConvTranspose1d(4, 8, 3, bias=False), nn.BatchNorm1d, (2, 4, 5)),
        (lambda: nn.Conv1d(4, 8, 3), nn.BatchNorm1d, (2, 4, 9)),
        (lambda: nn.Conv3d(4, 8, 2), lambda n: nn.BatchNorm3d(n, affine=False), (2, 4, 3, 4, 5)),
        (lambda: nn.Linear(4, 8), nn.BatchNorm1d, (3, 4)),
    ],
)
def test_batch_norm_folds(fused, layer, norm, shape):
    model = Net(lambda m, x: m.norm(m.layer(x)), layer=layer(), norm=norm(8))
    assert fused(model, torch.randn(shape)).counts["fold_batch_norm"] == 1


@pytest.mark.parametrize(
    ("forward", "norm", "reason"),
    [
        (lambda m, x: m.norm(y := m.layer(x)) + y, {}, "read elsewhere"),
        (lambda m, x: m.norm(m.layer(x)), {"track_running_stats": False}, "own statistics"),
        (lambda m, x: m.norm(m.layer(x.view(-1, 4, 1).expand(-1, 4, 4))), {}, "output channels"),
        (lambda m, x: m.norm(m.layer(x).relu()), {}, "straight before"),
    ],
)
def test_batch_norm_is_left_with_a_reason(fused, forward, norm, reason):
    report = fused(Net(forward, layer=nn.Linear(4, 4), norm=nn.BatchNorm1d(4, **norm)), torch.randn(16, 4))
    assert "fold_batch_norm" not in report.counts
    assert [module for module, why in report.left if reason in why] == ["norm"]


def test_other_uses_of_a_folded_conv_are_unchanged(fused):
    model = Net(lambda m, x: (m.bn(m.conv(x)), m.conv(x * 2)), conv=nn.Conv2d(3, 4, 1), bn=nn.BatchNorm2d(4))
    assert fused(model, images()).counts["fold_batch_norm"] == 1


def _read_later(m, x):
    skip = m.a(x)
    view = skip[:, :2]
    return torch.relu(m.b(m.c(x)) + skip), view * 1


def _written_through_a_view(m, x):
    y = m.a(x)
    F.dropout(y, training=False)[:, :2].relu_()
    y[:, 2] = 1.0
    z = y.flatten(1)
    y += m.c(x)
    return z


@pytest.mark.parametrize(
    "forward", [_read_later, _written_through_a_view, lambda m, x: (m.b(m.a(x)) + x).relu()]
)
def test_no_fusion_overwrites_a_live_tensor(fused, forward):
    x = images()
    before = x.clone()
    fused(Net(forward, **{name: nn.Conv2d(3, 3, 1) for name in "abc"}), x)
    assert torch.equal(x, before)


@pytest.mark.parametrize("length", [1, 9])
def test_one_dimensional_convs_are_fused(fused, length):
    def forward(m, x):
        y = F.gelu(m.wide(x))
        return m.last(torch.relu(m.b(m.a(y).relu()) + y)).view(len(x), -1)

    convs = {name: nn.Conv1d(4, 4, 3, padding=2, dilation=2) for name in "ab"}
    model = Net(forward, wide=nn.Conv1d(2, 4, 3, 2, 1), last=nn.Conv1d(4, 4, 1, groups=2), **convs)
    counts = fused(model, torch.randn(2, 2, length)).counts
    assert (counts["prepack_weights"], counts["conv_activation"], counts["conv_add"]) == (4, 3, 1)


@pytest.mark.parametrize("quicker", [True, False])
@pytest.mark.parametrize(("inputs", "outputs", "groups"), [(16, 16, 4), (24, 10, 2), (24, 48, 6)])
def test_narrow_groups_are_paired_where_that_is_quicker(fused, monkeypatch, quicker, inputs, outputs, groups):
    def measured(_, usual, rival):
        torch.testing.assert_close(rival(), usual(), atol=0.02, rtol=0.02)
        return quicker

    monkeypatch.setattr(autotune, "clearly_quicker", measured)
    model = nn.Sequential(nn.Conv2d(inputs, outputs, 3, 2, 1, groups=groups), nn.ReLU())
    paired = "pair_groups" in fused(model, torch.randn(2, inputs, 5, 6)).counts
    assert paired == (quicker and fused.recipe.precision == "bf16")


def test_a_broadcast_add_is_not_fused(fused):
    model = Net(lambda m, x: m.conv(x) + x.mean((2, 3), keepdim=True), conv=nn.Conv2d(3, 3, 1))
    assert "conv_add" not in fused(model, images()).counts


def test_attention_block(fused):
    def forward(m, x):
        mixed = F.scaled_dot_product_attention(*(layer(x).unsqueeze(1) for layer in (m.q, m.k, m.v)))
        return m.out(mixed.squeeze(1)) + x

    model = Net(
        forward, q=nn.Linear(8, 8), k=nn.Linear(8, 8, bias=False), v=nn.Linear(8, 4), out=nn.Linear(4, 8)
    )
    report = fused(model, torch.randn(2, 5, 8))
    assert (report.counts["merge_linears"], report.counts["prepack_weights"]) == (1, 2)
    if fused.recipe == BF16_ONEDNN:
        assert report.left == [("out", 'the residual stream stays in FP32 unless casting="full"')]
    else:
        assert report.counts["linear_add"] == 1


def test_matmuls_with_weights_count_as_linears(fused):
    def forward(m, x):
        y = torch.addmm(m.bias, x.view(-1, 8), m.first).view(*x.shape[:-1], 6)
        return torch.relu(F.gelu(y) @ m.second.t())

    model = Net(forward, first=torch.randn(8, 6), bias=torch.randn(6), second=torch.randn(4, 6))
    assert fused(model, torch.randn(2, 3, 8)).counts["linear_activation"] == 2


def test_constants_fold_and_random_numbers_do_not():
    model = Net(lambda m, x: x * torch.arange(4).exp() + torch.rand(4), unused=nn.Linear(1, 1))
    x = torch.ones(2, 4)
    fast = optimize(model, (x,), ONEDNN)
    assert not dispatched(fast, x).named("exp", "arange")
    assert not torch.equal(fast(x), fast(x))


def test_dlrm(fused):
    report = fused(DLRM(50).eval(), torch.rand(8, 13), torch.randint(50, (8, 26)))
    assert (report.counts["merge_embeddings"], report.counts["dot_interaction"]) == (1, 1)


def test_a_table_is_stored_low_only_where_every_reader_rounds():
    def table_dtypes(model, *args):
        return {
            tensors[0].dtype
            for tensors in dispatched(optimize(model, args, BF16_ONEDNN), *args).named("embedding")
        }

    assert table_dtypes(DLRM(50), torch.rand(8, 13), torch.randint(50, (8, 26))) == {torch.bfloat16}
    model = Net(
        lambda m, ids: m.layer(y := m.table(ids)) + y, table=nn.Embedding(9, 4), layer=nn.Linear(4, 4)
    )
    assert table_dtypes(model, torch.arange(3)) == {torch.float32}


@pytest.mark.parametrize("bad", [5, -1])
def test_an_id_outside_its_table_never_reads_a_neighbour(bad):
    tables = nn.ModuleList([nn.Embedding(5, 4), nn.Embedding(5, 4), nn.Embedding(7, 4)])
    model = Net(
        lambda m, ids: torch.cat([t(ids[:, 2 - i]) for i, t in enumerate(m.tables)], -1), tables=tables
    )
    ids = torch.tensor([[6, 4, 0], [1, 2, 3]])
    fast = optimize(model, (ids,), ONEDNN)
    assert len(dispatched(fast, ids).named("embedding")) == 1
    assert_agrees(model, fast, ids)
    with pytest.raises(IndexError):
        fast(torch.tensor([[0, bad, 0], [0, 0, 0]]))


@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
def test_embedding_bags_merge(mode):
    def forward(m, ids, offsets):
        return torch.stack([bag(i, o) for bag, i, o in zip(m.bags, ids, offsets, strict=True)], 1)

    model = Net(forward, bags=nn.ModuleList(nn.EmbeddingBag(rows, 4, mode=mode) for rows in (5, 9)))
    first = [torch.tensor([1, 4, 4]), torch.tensor([8, 0, 2, 3])], torch.tensor([[0, 1, 3], [0, 0, 2]])
    fast = optimize(model, first, ONEDNN)
    assert_agrees(model, fast, *first)
    assert_agrees(
        model, fast, [torch.tensor([0, 3]), torch.tensor([7, 7, 1, 5, 6])], torch.tensor([[0, 1], [0, 4]])
    )
    assert (fast.optimization.counts["merge_embeddings"], fast.optimization.eager_calls) == (1, 0)


@each_recipe
def test_a_view_after_a_conv_with_two_ranks(recipe):
    def forward(m, x):
        y = m.flat(x)
        return m.head(y.view(len(x), -1)), m.deep(y.view(len(x), 2, 2, 6, 6)).view(len(x), -1)

    model, x = (
        Net(forward, flat=nn.Conv2d(3, 4, 3), deep=nn.Conv3d(2, 3, 2), head=nn.Linear(144, 3)),
        images(),
    )
    assert_agrees(model, optimize(model, (x,), recipe), x)


@pytest.mark.parametrize("fusion", ["none", "fold", "graph"])
@pytest.mark.parametrize("layout", ["native", "channels_last"])
def test_activations_use_the_recipes_layout(fusion, layout):
    x = images()
    ((pooled,),) = dispatched(
        optimize(cnn(), (x,), Recipe(layout=layout, fusion=fusion, kernels="onednn")), x
    ).named("mean")
    assert pooled.is_contiguous() == (layout == "native")


def test_both_sides_of_a_branch_on_a_value_stay_right_and_fused():
    model = Net(lambda m, x: m.high(x) if x.sum() > 0 else m.low(x), high=mlp(), low=mlp())
    x = torch.rand(3, 16)
    fast = optimize(model, (x,), ONEDNN)
    assert_agrees(model, fast, x)
    assert_agrees(model, fast, -x)
    assert [module for name, module in fast.optimization.passes if name == "linear_activation"] == [
        "high.0",
        "low.0",
    ]
    assert fast.optimization.notes == [
        "The code of the model runs eagerly, as it branches on a tensor's value."
    ]


def test_hooks_keep_running_and_the_rest_is_fused():
    model, x, seen = nn.Sequential(mlp(), nn.Sequential(mlp(4))), torch.randn(3, 16), []
    model[1][0][0].register_forward_hook(lambda module, args, output: seen.append(output) or output * 2)
    fast = optimize(model, (x,), ONEDNN)
    seen.clear()
    assert_agrees(model, fast, x)
    torch.testing.assert_close(*seen)
    assert ("linear_activation", "0.0") in fast.optimization.passes


def test_a_wrong_rewrite_is_never_used(monkeypatch):
    def wrong(graph):
        for node in graph.nodes:
            if node.target is torch.ops.aten.gelu.default:
                node.target = torch.ops.aten.relu.default

    monkeypatch.setitem(epilogues.PASSES, "conv_add", wrong)
    model, x = mlp(), torch.randn(3, 16)
    fast = optimize(model, (x,), ONEDNN)
    assert_agrees(model, fast, x)
    assert "another result" in fast.optimization.notes[0]


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_nan_is_never_hidden(activation):
    model = Net(lambda m, x: m.act(m.layer(x.log())), layer=nn.Linear(4, 4), act=ACTIVATIONS[activation])
    fast = optimize(model, (torch.rand(2, 4),), ONEDNN)
    x = torch.tensor([[1.0, 2, 3, 4], [1, -1, 1, 1]])
    torch.testing.assert_close(fast(x), model(x), equal_nan=True)


ELSEWHERE = ("attention_matmuls", "generate_kernels", "fuse_pointwise", "cuda_graph")
PASSES = [name for name in PASS_NAMES if name not in ELSEWHERE]


@pytest.mark.parametrize("name", PASSES)
def test_each_pass_can_be_skipped(name):
    def forward(m, x, dense, ids):
        q = x * x.cos() + torch.cat([-x[..., 4:], x[..., :4]], -1) * x.cos()
        k, v = (part[:, :, None].expand(2, 1, 3, 8, 8).reshape(q.shape) for part in (x[:, :1], x[:, 2:]))
        mixed = F.scaled_dot_product_attention(q, k, v)
        return m.cnn(x), m.dlrm(dense, ids), m.a(dense) * m.b(dense), m.c(dense) + dense, mixed

    model = Net(forward, cnn=cnn(), dlrm=DLRM(9), **{key: nn.Linear(13, 13) for key in "abc"})
    inputs = images(), torch.rand(2, 13), torch.randint(9, (2, 26))
    fast = optimize(model, inputs, replace(ONEDNN, skip_passes=name))
    assert_agrees(model, fast, *inputs)
    missing = set(PASSES) - set(fast.optimization.counts)
    dependent = {"fold_constants": ["dot_interaction"], "fold_batch_norm": ["conv_add", "conv_activation"]}
    assert missing == {name, "pair_groups", *dependent.get(name, [])}  # That one is for BF16.


def test_a_kept_module_costs_only_its_own_fusion(bf16_kernels):
    model, x = cnn(), images()
    fast = optimize(model, (x,), replace(BF16_ONEDNN, keep_fp32="bn2"))
    assert_agrees(model, fast, x)
    assert [name for name, module in fast.optimization.passes if module == "conv1"][:2] == [
        "fold_batch_norm",
        "conv_activation",
    ]
    assert ("fold_batch_norm", "conv2") not in fast.optimization.passes


def test_without_onednn_the_portable_passes_still_run(monkeypatch):
    monkeypatch.setattr(_onednn.platform, "machine", lambda: "arm64")
    model, x = cnn(), images()
    fast = optimize(model, (x,), ONEDNN)
    assert_agrees(model, fast, x)
    assert fast.optimization.counts == {"fold_batch_norm": 2, "channels_last": 2}
    assert {module for module, why in fast.optimization.left if "lacks oneDNN" in why} == {
        "conv1",
        "conv2",
        "head",
    }
    assert not dispatched(fast, x).named("mkldnn.")
