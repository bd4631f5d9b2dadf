"""Output metrics and per-layer error, against direct computations."""

import math
from dataclasses import replace

import pandas as pd
import pytest
import torch
import torch.nn.functional as F
from helpers import BF16, BF16_GRAPH, Net, cnn, distance, images, mlp
from scipy.stats import entropy
from torch import nn

from bf16lab import Recipe, metrics
from bf16lab.measure.activations import LOWEST_EXPONENT
from bf16lab.measure.layers import layer_errors
from bf16lab.transforms.inference.applying import apply_recipe
from bf16lab.transforms.inference.source import prepare

fusions = pytest.mark.parametrize("fusion", ["none", "graph"])


def errors(model, x, recipe):
    source = prepare(model, ((x,), {}))
    fast = apply_recipe(source, recipe)
    return pd.DataFrame(layer_errors(fast, source)).set_index("module"), fast


def test_output_metrics():
    before = torch.randn(50, 7) - 75
    after = before.bfloat16().float()
    (row,) = metrics.describe_outputs(before, after, {})
    p, q = (t.double().softmax(-1).numpy() for t in (before, after))
    assert row["kl"] == pytest.approx(entropy(p, q, axis=1).mean())
    assert row["top1"] == (p.argmax(1) != q.argmax(1)).mean() > 0
    assert row["relative"] == pytest.approx(distance(before, after))
    assert row["centred"] == pytest.approx(
        distance(*(t.double() - t.double().mean(1, keepdim=True) for t in (before, after)))
    )
    assert row["centred"] > 30 * row["relative"]
    assert row["max_abs"] == (before - after).abs().max()
    assert row["cosine"] == pytest.approx(
        F.cosine_similarity(before.flatten().double(), after.flatten().double(), 0).item()
    )
    assert metrics.kl_divergence(torch.tensor(p), torch.tensor(q)) == pytest.approx(row["kl"])


def test_scores_that_tie_once_rounded_change_rank():
    before = torch.tensor([[1.002, 1.001, 0.0], [3.0, 2.0, 1.0]])
    (row,) = metrics.describe_outputs(before, before.bfloat16().float(), {})
    assert (row["top1"], row["ranks"]) == (0, 0.5)


def test_padding_is_left_out():
    before = {"logits": torch.randn(2, 4, 5)}
    after = {"logits": before["logits"].clone()}
    after["logits"][1, 2:] = math.nan
    mask = torch.tensor([[1, 1, 1, 1], [1, 1, 0, 0]])
    assert [metrics.score(name, before, after, {"attention_mask": mask}) for name in metrics.METRICS] == [
        0
    ] * 4
    assert metrics.worst_error(before, after) == metrics.score("kl", before, after, {}) == math.inf


def test_the_worst_output_counts_and_only_new_infinities_do():
    masked = torch.tensor([1.0, -math.inf])
    assert metrics.worst_error((masked, torch.ones(9)), (masked * 1.5, torch.ones(9))) == 0.5
    assert metrics.worst_error(masked, torch.tensor([1.0, 0.0])) == math.inf
    assert metrics.worst_error(torch.arange(4), torch.tensor([0, 1, 2, 9])) == 0.25


@fusions
def test_local_and_accumulated_error(fusion):
    model, x = (
        nn.Sequential(nn.Linear(16, 16), nn.LayerNorm(16), nn.Sequential(nn.Linear(16, 8), nn.Linear(8, 8))),
        torch.randn(9, 16),
    )
    table, _ = errors(model, x, replace(BF16, fusion=fusion, kernels="onednn"))
    assert list(table.index) == ["0", "1", "2.0", "2.1", "2", ""]
    with torch.no_grad():
        hidden, expected = model[:2](x), model(x)
        with torch.autocast("cpu", torch.bfloat16):
            local, accumulated = model[2](hidden), model(x)
    assert table.loc["2", "local_error"] == pytest.approx(distance(expected, local), rel=0.05)
    assert table.loc["2", "accumulated_error"] == pytest.approx(distance(expected, accumulated), rel=0.05)
    assert table.loc["2", "max_abs"] == pytest.approx(expected.abs().max().item())
    powers = (torch.frexp(expected).exponent - 1 - LOWEST_EXPONENT).flatten()
    assert table.loc["2", "exponents"] == torch.bincount(powers, minlength=65).tolist()


def test_fused_models_are_measured_as_they_run(bf16_kernels):
    model, x = cnn(), images()
    table, fast = errors(model, x, replace(BF16_GRAPH, kernels="onednn"))
    assert table.loc["head", "accumulated_error"] == pytest.approx(distance(model(x), fast(x)), rel=1e-3)
    assert table.loc["bn1", "fused_with"] == "conv1, act"
    assert table["local_error"].between(1e-4, 0.02).all()


def test_an_in_place_layer_does_not_spoil_the_one_before():
    table, _ = errors(nn.Sequential(nn.Linear(16, 16), nn.ReLU(inplace=True)), torch.randn(9, 16), BF16)
    assert table.loc["0", "accumulated_error"] < 0.01
    assert table.loc["1", "local_error"] == 0


def test_each_call_has_a_row():
    table, _ = errors(Net(lambda m, x: m.layer(m.layer(x)), layer=nn.Linear(4, 4)), torch.randn(2, 4), BF16)
    assert list(table.loc["layer", "call"]) == [0, 1]


@fusions
def test_the_first_overflow_is_named_though_the_output_is_finite(fusion):
    model = nn.Sequential(
        nn.Linear(4, 4), nn.Linear(4, 4, bias=False), nn.Hardtanh(-6e4, 6e4), nn.LayerNorm(4)
    )
    nn.init.constant_(model[0].weight, 1)
    model[1].weight.data = torch.diag(torch.tensor([20_000.0, 1, 2, 3]))
    nn.init.zeros_(model[0].bias)
    x = torch.ones(3, 4)
    table, fast = errors(model, x, Recipe(precision="fp16", fusion=fusion, skip_passes="linear_activation"))
    assert fast(x).isfinite().all()
    assert table.query("first_nonfinite")[["overflow", "max_abs"]].to_dict("index") == {
        "1": {"overflow": 3, "max_abs": 80_000}
    }


@fusions
def test_an_overflow_in_a_parents_own_code_names_the_parent(fusion):
    block = Net(
        lambda m, x: m.second(m.first(x).abs().add(1) * 60_000 * 2),
        first=nn.Linear(4, 4),
        second=nn.Linear(4, 4),
    )
    table, _ = errors(nn.Sequential(block), torch.randn(2, 4), Recipe(precision="fp16", fusion=fusion))
    assert list(table.query("first_nonfinite").index) == ["0"]


def test_underflow_is_counted():
    model = nn.Sequential(nn.Linear(2, 2, bias=False))
    model[0].weight.data = torch.diag(torch.tensor([1e-4, 1.0]))
    x = torch.full((5, 2), 1e-4)
    assert [
        errors(model, x, Recipe(precision=name))[0].loc["0", "underflow"] for name in ("fp16", "bf16")
    ] == [5, 0]


@fusions
def test_a_branch_that_fp32_does_not_take_is_not_compared(fusion):
    def forward(m, x):
        return m.last(m.high(x) if m.gate(x).max() > 1 else m.low(x))

    model = Net(forward, gate=nn.Linear(16, 1, bias=False), high=mlp(), low=mlp(), last=nn.Linear(4, 4))
    nn.init.constant_(model.gate.weight, 1.001 / 16)
    table, _ = errors(model, torch.ones(2, 16), replace(BF16, fusion=fusion))
    assert math.isnan(table.loc["low", "accumulated_error"])
    assert table.loc["gate", "accumulated_error"] == pytest.approx(1e-3, rel=0.01)
    assert table.loc["", "accumulated_error"] > 0.1
