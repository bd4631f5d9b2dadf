"""`compare(task="training")` and `converge`."""

import copy
import math
from dataclasses import replace
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from helpers import BF16, cnn, distance, images, needs_onednn
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from bf16lab import Recipe, Study, Workload, compare, converge, load_workload, plots

SPLIT, PLAIN = (replace(BF16, update=update) for update in ("split", "plain"))


@pytest.fixture(scope="module")
def measured():
    torch.manual_seed(0)
    workload = Workload(cnn(), images(4, 48), target=torch.arange(4), loss=F.cross_entropy)
    before = copy.deepcopy(workload.model.state_dict())
    recipes = [BF16, SPLIT, Recipe(precision="bf16", fusion="graph"), Recipe(precision="fp16")]
    study = compare(workload, recipes, task="training", time_limit=0.05)
    torch.testing.assert_close(workload.model.state_dict(), before, rtol=0, atol=0)
    assert not any(module.training for module in workload.model.modules())
    return workload, study


def stock_gradients(workload, autocast):
    model = copy.deepcopy(workload.model).train()
    with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
        output = model(*workload.args)
    F.cross_entropy(output.float(), workload.target).backward()
    return {name: weight.grad for name, weight in model.named_parameters()}


def test_summary(measured):
    summary = measured[1].summary.set_index("recipe")
    assert list(summary["status"]) == ["ok", "ok", "ok", "failed", "ok"]
    assert "for inference" in summary["notes"]["bf16 graph"]
    fine = summary[summary["status"] == "ok"]
    assert (fine[["forward_ms", "backward_ms", "optimizer_ms", "peak_mb"]] > 0).all(axis=None)
    assert (
        0 == fine["gradient_error"]["fp32"] < fine["gradient_error"]["fp16"] < fine["gradient_error"]["bf16"]
    )


def test_gradient_error_is_that_of_stock_autocast(measured):
    workload, study = measured
    exact, cast = stock_gradients(workload, False), stock_gradients(workload, True)
    rows = study.gradients.query("recipe == 'bf16'")
    found = dict(zip(rows["module"] + "." + rows["parameter"], rows["error"], strict=True))
    assert found == pytest.approx({name: distance(exact[name], cast[name]) for name in exact}, rel=0.05)
    layers = study.errors.query("recipe == 'bf16'").set_index("module")
    assert layers["gradient_error"]["conv2"] == pytest.approx(found["conv2.weight"])
    assert layers["local_error"]["conv2"] > 0


def test_backward_is_attributed_and_its_flops_are_torchs(measured):
    workload, study = measured
    with FlopCounterMode(display=False) as counter:
        stock_gradients(workload, False)
    ops = study.ops.query("recipe == 'bf16'")
    assert ops["flops"].sum() == counter.get_total_flops()
    products = ops[(ops["phase"] == "backward") & (ops["flops"] > 0)]
    assert set(products["module"]) == {"conv1", "conv2", "head"}
    assert set(products["dtype"]) == {"bf16"}
    assert set(ops.query("phase == 'backward' and kind == 'norm'")["module"]) == {"bn1", "bn2"}
    casts = study.conversions.query("recipe == 'bf16' and kind == 'cast' and tensor == 'weight'")
    counts = casts.groupby("phase")["count"].sum().to_dict()
    assert counts.pop("backward") in (5, 6)  # Without oneDNN, a conv's backward makes a cast of its own.
    assert counts == {"optimizer": 5}


@needs_onednn
def test_reorders_in_backward_are_attributed(measured):
    rows = measured[1].conversions.query("recipe == 'fp32' and kind == 'reorder' and phase == 'backward'")
    assert set(rows["module"]) == {"conv1", "conv2"}


def test_it_saves_and_plots(measured, tmp_path):
    study = measured[1]
    loaded = Study.load(study.save(tmp_path / "a.json"))
    assert loaded.gradients.equals(study.gradients)
    assert loaded.summary.equals(study.summary)
    assert list(plots.phases(study.summary).data[1].x) == list(study.summary["backward_ms"].dropna())
    assert len(plots.gradient_error(study.gradients).data) == 3


def test_dropout_is_not_blamed_on_the_recipe_and_sparse_gradients_are_compared():
    model = nn.Sequential(nn.Embedding(50, 8, sparse=True), nn.Dropout(), nn.Linear(8, 3))
    workload = Workload(model, torch.randint(50, (16,)), target=torch.randint(3, (16,)), loss=F.cross_entropy)
    study = compare(workload, BF16, task="training", tables=(), time_limit=0.01)
    assert 0 < study.gradients["error"].max() < 0.02
    assert "dropout on" in study.summary["notes"][0]


def test_mistakes():
    with pytest.raises(ValueError, match="no loss"):
        compare(Workload(cnn(), images()), task="training")
    with pytest.raises(ValueError, match="Did you mean 'training'"):
        compare(Workload(cnn(), images()), task="train")


def test_digits_end_within_a_point_of_fp32_under_split_sgd():
    seen = []
    result = converge("digits", [Recipe(), SPLIT, PLAIN], steps=100, on_update=seen.append)
    fp32, split, plain = result.summary.itertuples()
    assert fp32.metric > 0.97 > result.curves["metric"][0]
    assert abs(split.metric - fp32.metric) <= 0.01
    assert split.lost_updates < 0.01 < 0.3 < plain.lost_updates
    assert [len(update.curves) for update in seen] == list(range(1, len(result.curves) + 1))
    assert list(result.plot().data[0].y) == list(result.curves.query("recipe == 'fp32'")["loss"])


def test_the_transformer_learns():
    curves = converge(load_workload("tiny-gpt", batch=8), BF16, steps=32).curves
    assert curves["test_loss"].iloc[-1] < 3.3 < curves["test_loss"][0] < math.log(256)


def test_the_shares_are_those_of_a_known_case():
    """Half of the weights get a gradient under FP16's smallest number. No update reaches BF16's spacing."""
    model = nn.Linear(1, 4, bias=False)
    nn.init.ones_(model.weight)
    workload = Workload(
        model,
        torch.ones(1, 1),
        target=torch.tensor([2.0, 2.0, 1e-9, 1e-9]),
        loss=lambda output, target: (output * target).sum(),
        optimizer=partial(torch.optim.SGD, lr=1e-3),
    )
    recipes = [
        PLAIN,
        Recipe(precision="fp16", loss_scaling=False),
        Recipe(precision="fp16"),
        Recipe(fusion="fold"),
    ]
    plain, unscaled, scaled, refused = converge(workload, recipes, steps=6).summary.itertuples()
    assert (plain.lost_updates, plain.flushed_gradients) == (1, 0)
    assert (unscaled.lost_updates, unscaled.flushed_gradients, unscaled.skipped_steps) == (0, 0.5, 0)
    assert (scaled.flushed_gradients, scaled.skipped_steps) == (0, 0)
    assert refused.status == "failed"
    assert "for inference" in refused.notes
