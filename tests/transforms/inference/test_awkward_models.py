"""Models whose behaviour depends on more than their weights and inputs."""

import copy
import importlib
from dataclasses import replace

import pytest
import torch
from helpers import (
    BF16,
    BF16_GRAPH,
    GRAPH,
    Net,
    assert_agrees,
    cnn,
    dispatched,
    distance,
    each_recipe,
    images,
    mlp,
)
from torch import nn

from bf16lab import Recipe, Workload, compare, hardware, optimize
from bf16lab.transforms.graph.cache import MAX_TRACES


@pytest.fixture
def native_bf16(monkeypatch):
    monkeypatch.setattr(hardware, "support", lambda *_: "native")


@pytest.mark.parametrize("recipe", [None, GRAPH, BF16, Recipe(fusion="compile", backend="eager")], ids=str)
def test_a_cache_is_never_filled_from_the_example(recipe, native_bf16):
    def forward(m, x, context):
        if not hasattr(m, "memory"):
            m.memory = m.layer(context)
        m.history.append(len(m.history))
        return x + m.memory * len(m.history)

    model = Net(forward, layer=mlp(), history=[])
    fast = optimize(model, (torch.randn(3, 4), torch.randn(3, 16)), recipe)
    assert recipe or fast.optimization.recipe == BF16_GRAPH
    for _ in range(2):
        for _ in range(2):
            assert_agrees(model, fast, torch.randn(3, 4), torch.randn(3, 16))
        del model.memory, fast.memory


def positions():
    rope = Net(
        lambda m, x: (torch.arange(x.shape[0]).float()[:, None] @ m.rates).sin(), rates=torch.rand(1, 16)
    )
    return Net(lambda m, x: m.layer(x + m.rope(x)), rope=rope, layer=mlp())


def test_work_on_sizes_alone_is_as_exact_at_every_size():
    model = positions()
    fast = optimize(model, (torch.randn(1024, 16),), BF16_GRAPH)
    for length in (1024, 1025):
        assert_agrees(model, fast, torch.randn(length, 16))
    assert fast.optimization.eager_calls == 0


def test_the_default_is_also_safe_for_calls_that_run_eagerly(native_bf16):
    assert optimize(positions(), (torch.randn(1024, 16),)).optimization.recipe.keep_fp32 == ("rope",)


@each_recipe
def test_writes_reach_inputs_that_had_to_be_converted(recipe):
    def forward(m, x, cache, log):
        cache[1] = m.layer(x)[0]
        log.append(len(log))
        return cache * 1

    model, x = Net(forward, layer=mlp()), torch.randn(3, 16)
    fast = optimize(model, (x, torch.zeros(2, 4), [x]), recipe)
    with torch.inference_mode():
        cache, log = torch.zeros(2, 4), [x]
        fast(x, cache, log)
    assert distance(model.layer(x)[0], cache[1]) < 0.02
    assert log[1:] == [1]


@pytest.mark.parametrize("wrap", ["closure", "compiled", "compiled child"])
def test_the_original_is_not_run_through_a_closure(wrap):
    model, x = cnn().train(), images()
    given = (
        nn.Sequential(torch.compile(model, backend="eager"))
        if "child" in wrap
        else torch.compile(model, backend="eager")
    )
    if wrap == "closure":
        given = Net(lambda m, x: m.run(x), inner=model, run=lambda x: model(x)).train()
    before = copy.deepcopy(model)
    fast = optimize(given, (x,), GRAPH)
    assert_agrees(before.eval(), fast, x)
    torch.testing.assert_close(model.state_dict(), before.state_dict())
    assert fast.optimization.counts["fold_batch_norm"] == 2


@each_recipe
@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_padded_positions_are_as_the_encoders_fast_path_leaves_them(recipe):
    encoder = nn.TransformerEncoder(
        nn.TransformerEncoderLayer(16, 2, 32, batch_first=True), 2, nn.LayerNorm(16)
    )
    nn.init.normal_(encoder.norm.bias)
    model = Net(
        lambda m, ids: m.encoder(m.table(ids), src_key_padding_mask=ids == 0),
        table=nn.Embedding(9, 16),
        encoder=encoder,
    )
    fast = optimize(model, (torch.randint(1, 9, (2, 4)),), recipe)
    for ids in ([[1, 2, 3, 4], [5, 6, 0, 0]], [[1, 2, 3, 4], [0, 6, 7, 0]]):
        assert_agrees(model, fast, torch.tensor(ids))
    assert fast.optimization.eager_calls == 0


def test_a_fully_cast_graph_can_fall_back():
    model = Net(
        lambda m, t: m.layer(m.norm((t[:, None] * torch.arange(16.0)).sin())),
        layer=mlp(),
        norm=nn.LayerNorm(16),
    )
    fast = optimize(model, (torch.rand(3),), replace(BF16_GRAPH, casting="full"))
    assert fast(torch.rand(0)).shape == (0, 4)


def test_a_model_that_keeps_being_changed_stops_being_traced_until_it_settles():
    model, x = Net(lambda m, x: m.layer(x) * m.step, layer=mlp(), step=0), torch.randn(3, 16)
    fast = optimize(model, (x,), GRAPH)
    for model.step in range(1, 30):
        fast.step = model.step
        assert_agrees(model, fast, x)
    assert fast.optimization.graphs == MAX_TRACES
    for _ in range(25):
        assert_agrees(model, fast, x)
    assert fast.optimization.graphs == MAX_TRACES + 1


@pytest.mark.parametrize("fusion", ["none", "graph"])
def test_keeping_attentions_output_projection_really_keeps_it(fusion):
    model, x = Net(lambda m, x: m.mix(x, x, x)[0], mix=nn.MultiheadAttention(8, 2)), torch.randn(3, 2, 8)
    fast = optimize(model, (x,), replace(BF16, fusion=fusion, keep_fp32="*.out_proj"))
    assert set(dispatched(fast, x).matmul_dtypes) == {torch.float32}


def test_the_order_of_keywords_is_kept():
    model = Net(lambda m, **parts: m.layer(torch.cat(list(parts.values()), -1)), layer=mlp())
    user, item = torch.randn(2, 3, 8)
    fast = optimize(model, recipe=GRAPH, kwargs={"user": user, "item": item})
    assert_agrees(model, fast, user=user, item=item)
    assert_agrees(model, fast, item=item, user=user)
    assert fast.optimization.eager_calls == 0


def test_the_worker_measures_code_as_it_has_been_patched(tmp_path, monkeypatch):
    source = (
        "import torch\nSCALE = 1\nclass Mine(torch.nn.Tanh):\n    def forward(self, x): return x * SCALE\n"
    )
    (tmp_path / "my_model.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    mine = importlib.import_module("my_model")

    def measured(model):
        workload = Workload(model.eval(), torch.ones(1), target=0, metric=lambda output, _: output.item())
        study = compare(workload, [], tables=(), time_limit=0.05)
        return study.summary["task_metric"][0], len(study.workload.notes)

    mine.SCALE = 3
    assert measured(mine.Mine()) == (3, 0)
    monkeypatch.setattr(nn.Tanh, "forward", lambda self, x: x * 5)
    assert measured(nn.Tanh()) == (5, 1)


def _writes_through_flatten(y):
    if y.abs().sum() > 0:
        y.flatten(1)[:, 1] = 0  # Small enough to pass for BF16's error.
    return y


@pytest.mark.parametrize("recipe", [None, GRAPH, Recipe(layout="channels_last")], ids=str)
@pytest.mark.parametrize("rank", [1, 2])
@pytest.mark.parametrize(
    "code",
    [
        _writes_through_flatten,
        lambda y: y.as_strided((len(y), 5), (y[0].numel(), 1)),
        lambda y: torch.view_as_complex(y.unflatten(-1, (-1, 2))).abs(),
    ],
)
def test_code_that_depends_on_the_layout_gets_the_one_that_it_knows(code, rank, recipe):
    model = Net(lambda m, x: code(m.conv(x).float()), conv=(nn.Conv1d, nn.Conv2d)[rank - 1](4, 16, 1))
    x = torch.randn(2, 4, *[12] * rank)
    fast = optimize(model, (x,), recipe)
    torch.testing.assert_close(fast(x), model(x), atol=0.03, rtol=0)
    assert torch.equal(fast(x) == 0, model(x) == 0)
    # A graph keeps channels-last to itself. Eager code that reads strides can only do without it.
    turns_native = (
        rank == 2 and fast.optimization.recipe.fusion == "none" and code is not _writes_through_flatten
    )
    assert (fast.optimization.recipe.layout == "native") == turns_native
    assert ("stays native" in repr(fast.optimization)) == turns_native


def test_a_write_through_flatten_in_a_branch_that_the_example_missed():
    model = Net(
        lambda m, x, blank=False: _writes_through_flatten(m.conv(x)) if blank else m.conv(x),
        conv=nn.Conv2d(4, 8, 1),
    )
    x = torch.randn(2, 4, 5, 5)
    fast = optimize(model, (x,), Recipe(layout="channels_last"))
    for _ in range(2):
        assert_agrees(model, fast, x, blank=True)
    assert fast.optimization.recipe.layout == "channels_last"


def _page(size):
    """White, with a picture in one corner. Sums of so many equal numbers show any loss of accuracy."""
    x = torch.ones(1, 3, size, size)
    x[..., : size // 2, : size // 2] = torch.rand(3, size // 2, size // 2)
    return x


@pytest.mark.parametrize(
    "recipe", ["channels_last", "channels_last graph", "channels_last graph kernels=onednn", "graph"]
)
@pytest.mark.parametrize("layer", [nn.GroupNorm(4, 4), nn.AdaptiveAvgPool2d(1)], ids=str)
@pytest.mark.parametrize(
    "conv", [nn.Conv2d(3, 4, 1), nn.ConstantPad3d((0, 0, 0, 0, 0, 1), 0.3)], ids=["conv", "pad"]
)
def test_means_over_a_large_flat_image_stay_accurate(conv, layer, recipe):
    model, x = nn.Sequential(conv, layer).eval(), _page(768)
    fast = optimize(model, (_page(16),), Recipe.parse(recipe))
    fast(_page(24))
    assert distance(copy.deepcopy(model).double()(x.double()), fast(x)) < 1e-4


@pytest.mark.parametrize("kernels", ["auto", "onednn"])
def test_a_fully_masked_row_stays_finite_where_the_mask_is_fp32s_lowest_number(kernels):
    def forward(m, x, mask):
        lowest = torch.full([], torch.finfo(torch.float32).min)
        return torch.where(mask, m.layer(x), lowest).softmax(-1)

    model, x = Net(forward, layer=mlp()), torch.randn(3, 16)
    fast = optimize(
        model, (x, torch.ones(3, 4, dtype=torch.bool).tril()), replace(BF16_GRAPH, kernels=kernels)
    )
    assert_agrees(model, fast, x, torch.zeros(3, 4, dtype=torch.bool))


@pytest.mark.parametrize("kernels", ["auto", "onednn"])
def test_outputs_share_no_memory_that_the_originals_do_not(kernels):
    model = Net(lambda m, x: ((y := m.layer(x))[:, 0], y[:, 0].contiguous()), layer=mlp())
    x = torch.randn(3, 5, 16)
    first, second = optimize(model, (x,), replace(GRAPH, kernels=kernels))(x)
    first.zero_()
    assert second.all()
