"""Each casting against stock PyTorch, and what `keep_fp32` keeps."""

import copy
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from helpers import BF16, BF16_GRAPH, Net, assert_agrees, cnn, dispatched, distance, each_recipe, images, mlp
from torch import nn

from bf16lab import Recipe, hardware, optimize

fusions = pytest.mark.parametrize("fusion", ["none", "graph"])
castings = pytest.mark.parametrize("casting", ["precast", "autocast", "full"])


def tied():
    model = Net(lambda m, ids: m.head(m.norm(m.mix(m.table(ids)) + m.table(ids))), table=nn.Embedding(50, 16))
    model.mix, model.norm, model.head = nn.Linear(16, 16), nn.LayerNorm(16), nn.Linear(16, 50, bias=False)
    model.head.weight = model.table.weight
    return model, torch.randint(50, (2, 7))


@pytest.mark.parametrize(("precision", "dtype"), [("bf16", torch.bfloat16), ("fp16", torch.float16)])
@pytest.mark.parametrize("casting", ["precast", "autocast"])
def test_mixed_precision_is_stock_autocast_to_the_bit(precision, dtype, casting):
    for model, x in [tied(), (cnn(), images())]:
        with torch.no_grad(), torch.autocast("cpu", dtype):
            expected = model(x).float()
        assert torch.equal(optimize(model, (x,), Recipe(precision=precision, casting=casting))(x), expected)


def test_a_graph_rounds_where_stock_autocast_does():
    model, ids = tied()
    with torch.no_grad(), torch.autocast("cpu", torch.bfloat16):
        expected = model(ids).float()
    assert (
        distance(expected, optimize(model, (ids,), replace(BF16, fusion="graph", kernels="onednn"))(ids))
        < 1e-3
    )


def test_full_is_model_to_dtype():
    model, x = cnn(), images()
    expected = copy.deepcopy(model).bfloat16()(x.bfloat16()).float()
    assert torch.equal(optimize(model, (x,), replace(BF16, casting="full"))(x), expected)


@fusions
@pytest.mark.parametrize(("casting", "casts"), [("precast", 0), ("autocast", 1)])
def test_weights_are_converted_once_or_on_each_call(fusion, casting, casts):
    x = torch.randn(3, 16)
    fast = optimize(mlp(), (x,), replace(BF16, casting=casting, fusion=fusion))
    assert [tensors[0].shape for tensors in dispatched(fast, x).named("_to_copy")].count((32, 16)) == casts


@each_recipe
def test_matmuls_run_in_the_precision_that_the_label_names(recipe):
    x = images()
    wanted = torch.bfloat16 if recipe.precision == "bf16" else torch.float32
    assert dispatched(optimize(cnn(), (x,), recipe), x).matmul_dtypes == [wanted] * 3


@fusions
@castings
def test_a_kept_module_reads_the_original_of_a_tied_weight(fusion, casting):
    model, ids = tied()
    fast = optimize(
        model, (ids,), replace(BF16, casting=casting, fusion=fusion, kernels="onednn", keep_fp32="head")
    )
    log = dispatched(fast, ids)
    assert log.matmul_dtypes == [torch.bfloat16, torch.float32]
    weight = log.named("mm.", "linear")[-1][1].to_dense()
    assert torch.equal(weight if weight.shape[0] == 50 else weight.t(), model.table.weight)
    assert_agrees(model, fast, ids)


def rotary(guarded):
    def angles(m, positions):
        with (
            torch.autocast("cpu", enabled=False)
            if guarded and torch.is_autocast_enabled("cpu")
            else torch.no_grad()
        ):
            return (positions[:, None].float() @ m.rates[None]).sin()

    rope = Net(angles, rates=torch.rand(16))
    return Net(lambda m, positions: m.out(m.rope(positions)), rope=rope, out=nn.Linear(16, 8))


@fusions
@castings
def test_keeping_reaches_plain_function_calls_and_original_buffers(fusion, casting):
    model, positions = rotary(False), torch.arange(65_500, 65_536)
    recipe = replace(BF16, casting=casting, fusion=fusion)
    assert (
        distance(
            model(positions), optimize(model, (positions,), replace(recipe, casting="precast"))(positions)
        )
        > 0.3
    )
    assert_agrees(model, optimize(model, (positions,), replace(recipe, keep_fp32="r*")), positions)


@fusions
def test_a_block_that_turns_autocast_off_stays_in_fp32(fusion):
    model, positions = rotary(True), torch.arange(65_500, 65_536)
    fast = optimize(model, (positions,), replace(BF16, fusion=fusion))
    assert_agrees(model, fast, positions)
    assert fast.optimization.eager_calls == 0


@fusions
def test_mixed_precision_casts_no_input_early(fusion):
    model = Net(
        lambda m, t, ids: m.out((t * 3).sin() + m.table(ids)), out=nn.Linear(4, 4), table=nn.Embedding(300, 4)
    )
    inputs = torch.full((2, 4), 998.39), torch.tensor([256, 257])
    assert_agrees(model, optimize(model, inputs, replace(BF16, fusion=fusion)), *inputs)


@pytest.mark.parametrize("casting", ["precast", "full"])
def test_a_huge_variance_is_folded_before_any_cast(casting):
    model, x = (
        Net(lambda m, x: m.bn(m.conv(x)), conv=nn.Conv2d(3, 4, 1), bn=nn.BatchNorm2d(4)),
        images() * 300,
    )
    model.bn.running_var.fill_(100_000)
    fast = optimize(model, (x,), Recipe(precision="fp16", casting=casting, fusion="fold"))
    assert distance(model(x), fast(x)) < 2e-3


@fusions
def test_an_explicit_recipe_is_obeyed_into_overflow(fusion):
    model, x = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4), nn.ReLU()), torch.ones(2, 4)
    nn.init.constant_(model[0].weight, 20_000)
    assert not optimize(model, (x,), Recipe(precision="fp16", fusion=fusion))(x).isfinite().all()


def test_an_error_in_low_precision_names_its_module():
    mask = Net(lambda m, x: x.masked_fill(x < 0, torch.finfo(torch.float32).min).softmax(-1))
    model, x = nn.Sequential(nn.Linear(4, 4), mask), torch.randn(2, 4)
    with pytest.raises(RuntimeError, match="Raised in 1,"):
        optimize(model, (x,), BF16)


@each_recipe
@pytest.mark.parametrize("kind", ["fft", "lstm", "encoder"])
def test_layers_that_resist_low_precision_work(recipe, kind):
    layer = {
        "fft": Net(lambda m, x: torch.fft.rfft(x).abs()),
        "lstm": Net(lambda m, x: m.rnn(x)[0], rnn=nn.LSTM(16, 8, batch_first=True)),
        "encoder": nn.TransformerEncoder(nn.TransformerEncoderLayer(16, 2, 32, batch_first=True), 2),
    }[kind]
    model, x = nn.Sequential(nn.Linear(16, 16), layer).eval(), torch.randn(2, 5, 16)
    fast = optimize(model, (x,), recipe)
    assert_agrees(model, fast, x)
    if kind == "fft" and recipe.casting == "full":
        assert "FP32" in repr(fast.optimization).replace("than FP32", "")


@each_recipe
def test_a_model_that_arrives_in_bf16_keeps_its_dtypes(recipe):
    model, x = mlp().bfloat16(), torch.randn(3, 16).bfloat16()
    fast = optimize(model, (x,), recipe)
    assert fast(x).dtype == torch.bfloat16
    assert distance(copy.deepcopy(model).double()(x.double()), fast(x)) < 0.02
    assert any("rounded before" in note for note in fast.optimization.notes)


def test_the_baseline_is_true_fp32_whatever_the_caller_has_set():
    model, x = mlp(), torch.randn(3, 16)
    expected = model(x)
    torch.set_float32_matmul_precision("medium")
    try:
        with torch.autocast("cpu", torch.bfloat16):
            assert torch.equal(optimize(model, (x,), Recipe())(x), expected)
            assert torch.is_autocast_enabled("cpu")
        assert torch.get_float32_matmul_precision() == "medium"
    finally:
        torch.set_float32_matmul_precision("highest")


def test_bad_recipes_name_the_cause():
    with pytest.raises(ValueError, match="Did you mean 'head'"):
        optimize(cnn(), (images(),), replace(BF16, keep_fp32="haed"))
    with pytest.raises(ValueError, match="CUDA only"):
        optimize(cnn(), (images(),), Recipe(precision="tf32"))
    with pytest.raises(ValueError, match="Did you mean 'inductor'"):
        optimize(cnn(), (images(),), Recipe(fusion="compile", backend="indcutor"))


@pytest.mark.parametrize(("support", "precision"), [("native", "bf16"), ("emulated", "fp32")])
def test_the_default_uses_bf16_only_where_it_is_native(monkeypatch, support, precision):
    monkeypatch.setattr(hardware, "support", lambda *_: support)
    model, x = cnn(), images()
    fast = optimize(model, (x,))
    assert fast.optimization.recipe == replace(BF16_GRAPH, precision=precision)
    assert_agrees(model, fast, x)


def test_the_default_stays_within_five_percent(monkeypatch):
    monkeypatch.setattr(hardware, "support", lambda *_: "native")
    model, positions = rotary(False), torch.arange(65_500, 65_536)
    assert distance(model(positions), optimize(model, (positions,))(positions)) < 0.05
    hopeless = Net(
        lambda m, x: F.linear(x + 1000, m.weight) - F.linear(x * 0 + 1000, m.weight), weight=torch.randn(4, 4)
    )
    x = torch.randn(3, 4)
    fast = optimize(hopeless, (x,))
    assert distance(hopeless(x), fast(x)) < 0.05
    assert fast.optimization.recipe.precision == "fp32"
