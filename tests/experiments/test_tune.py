import math
import threading

import pytest
import torch
from helpers import BF16, Net, distance, mlp
from torch import nn

from bf16lab import Recipe, Workload, blame, metrics, optimize, tune
from bf16lab.core.errors import TrialError
from bf16lab.transforms.inference.blame import Judge, Search, repair
from bf16lab.transforms.inference.source import prepare


def residual(fragile=False):
    """A block that barely errs or, if fragile, one whose matmul must cancel a large offset."""
    offset = 300 * fragile
    block = Net(lambda m, x: x + 0.1 * m.layer(x + offset), layer=nn.Linear(8, 8, bias=False))
    block.layer.weight.data -= block.layer.weight.data.mean(1, keepdim=True)
    return block


def chain(depth, *fragile):
    return nn.Sequential(*(residual(index in fragile) for index in range(depth))).eval()


def judged(model, x):
    expected, calls = model(x), []
    return (
        prepare(model, ((x,), {})),
        Judge(lambda m: calls.append(1) or metrics.worst_error(expected, m(x)), 2),
        calls,
    )


def workload(model, batches=3):
    return Workload(model, torch.randn(16, 8), batches=[torch.randn(16, 8) for _ in range(batches - 1)])


def test_the_cost_follows_the_culprits_not_the_layers():
    counts = []
    for depth in (16, 256):
        source, judge, calls = judged(chain(depth, 5, depth - 3), torch.randn(16, 8))
        assert sorted(repair(source, BF16, judge, 0.01).keep) == sorted(["5.layer", f"{depth - 3}.layer"])
        counts.append(len(calls))
    assert counts[1] <= counts[0] + 2 * 2 * 4


def test_of_two_culprits_the_cheaper_is_kept():
    source, judge, _ = judged(chain(6, 1, 4), torch.randn(200, 8))
    both = Search(source, BF16, judge).weight(("",)) ** 0.5
    for costs in ({"1.layer": 1, "4.layer": 50}, {"1.layer": 50, "4.layer": 1}):
        assert repair(source, BF16, judge, 0.9 * both, costs.get).keep == [min(costs, key=costs.get)]


def test_a_module_without_parameters_is_blamed():
    rope = Net(lambda m, x: (x[:, :1].abs().mul(65_000) @ m.rates).sin(), rates=torch.rand(1, 8))
    table = blame(workload(nn.Sequential(rope, *chain(4))), most=1)
    assert table.loc[0, ["module", "culprit"]].tolist() == ["0", True]
    assert table.loc[0, "share"] > 0.9


def test_tune_keeps_the_culprit_and_its_code_runs():
    given = workload(chain(6, 3))
    result = tune(given, budget=0.005, precisions="bf16")
    assert (result.recipe.precision, result.recipe.keep_fp32) == ("bf16", ("3.layer",))
    assert max(result.error, result.held_out_error) <= 0.005
    fit = result.tried.query("meets_budget and recipe.str.startswith('bf16')")
    assert result.speedup == fit["speedup"].max()
    scope = {"model": given.model, "args": given.args, "kwargs": {}}
    exec(result.code, scope)
    errors = [distance(given.model(*b.args), scope["fast"](*b.args)) for b in given.all_batches]
    assert sum(errors) / len(errors) == pytest.approx(result.error, rel=1e-3)
    assert [trace.marker.symbol for trace in result.plot().data].count("star") == 1


def test_diffuse_error_is_called_diffuse_and_fp32_is_the_answer():
    result = tune(workload(chain(24), batches=1), budget=1e-5, precisions="bf16")
    assert result.recipe.precision == "fp32"
    assert math.isnan(result.held_out_error)
    assert all(words in " ".join(result.notes) for words in ("diffuse", "example only"))


def test_unseen_batches_can_veto():
    model = nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8)).eval()
    result = tune(Workload(model, torch.randn(4, 8), batches=[torch.full((4, 8), 1e6)]), precisions="fp16")
    assert result.recipe.precision == "fp32"
    assert result.tried.set_index("recipe").loc["fp16 channels_last graph", "held_out_error"] == math.inf


def test_a_candidate_that_raises_is_survived_and_mended():
    def picky(m, x):
        y = x @ m.layer.weight
        if y.dtype != torch.float32:
            raise TypeError("This layer takes FP32 only.")
        return y * y.numpy().size

    model = nn.Sequential(residual(), Net(picky, layer=nn.Linear(8, 8)))
    result = tune(
        workload(model),
        lambda before, after: (before - after).abs().max() / before.abs().max(),
        precisions="bf16",
    )
    assert "failed" in set(result.tried["status"])
    assert result.recipe.keep_fp32 == ("1",)


def test_top1_is_searched_by_a_smooth_guide():
    head = nn.Linear(8, 20)
    nn.init.constant_(head.bias, -75)
    given = Workload(nn.Sequential(*chain(4), head, nn.LogSoftmax(-1)).eval(), torch.randn(200, 8))
    assert tune(given, "top1", 0.02, precisions="bf16").recipe.keep_fp32 == ("4",)


def test_out_of_time_or_cancelled_gives_a_safe_answer():
    given, cancel = workload(chain(6, 3)), threading.Event()
    assert tune(given, time_limit=1e-6).recipe == Recipe()
    result = tune(
        given, precisions="bf16", cancel=cancel, progress=lambda _, text: "finding" in text and cancel.set()
    )
    assert result.recipe.precision == "fp32"
    assert "Stopped early" in " ".join(result.notes)
    assert (
        distance(given.model(*given.args), optimize(given.model, given.args, result.recipe)(*given.args))
        < 1e-3
    )


def test_bad_metrics():
    with pytest.raises(ValueError, match="Did you mean 'top1'"):
        tune(workload(mlp(8)), "top-1")
    with pytest.raises(TrialError, match="applies to none of the outputs"):
        tune(workload(nn.Linear(8, 1)), "kl")
