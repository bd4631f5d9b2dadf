"""A verdict covers all the data that was given, or says what it covers."""

import copy
import itertools
import math
from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import BF16, Net, distance
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from bf16lab import Recipe, Study, Workload, blame, compare, converge, optimize, optimize_training, tune
from bf16lab.core.recipe import BEST_BF16
from bf16lab.runner import Session
from bf16lab.study.run import Run, verdict
from bf16lab.tasks.tuning import CheckBudget
from bf16lab.workloads import Batch

QUICK = {"time_limit": 0.02, "tables": (), "progress": False}
X, Y = torch.arange(12.0).view(3, 4), torch.tensor([2, 0, 1])


class Named(nn.Module):
    def forward(self, x, mask=None, scale=1):
        return x * scale


def accuracy(output, target):
    return (output.argmax(-1) == target).float().mean()


def cancelling():
    """A layer that BF16 gets right, unless its inputs share a large offset."""
    layer = nn.Linear(32, 32, bias=False)
    layer.weight.data -= layer.weight.data.mean(1, keepdim=True)
    return nn.Sequential(layer).eval()


@pytest.mark.parametrize(
    ("example", "item", "args", "keywords"),
    [
        ({"args": (X,)}, [X, Y], 1, []),
        ({"args": (X,)}, {"x": X, "label": Y}, 0, ["x"]),
        ({"args": (X,)}, {"image": X, "y": Y}, 1, []),
        ({"args": (X,)}, ({"x": X}, Y), 0, ["x"]),
        ({"args": (X, X)}, (X, X, Y), 2, []),
        ({"args": (X, X)}, ((X, X), Y), 2, []),
        ({"args": (X,), "kwargs": {"scale": 2}}, (X, Y), 1, ["scale"]),
        ({"kwargs": {"x": X}}, (X, Y), 0, ["x"]),
        ({"kwargs": {"x": X, "mask": X}}, {"x": X, "mask": X, "labels": Y}, 0, ["x", "mask"]),
        ({"kwargs": {"x": X, "mask": Y.clone()}}, {"x": X, "mask": Y}, 0, ["x", "mask"]),
        ({"args": ({"a": X},)}, {"a": X, "target": Y}, 1, []),
    ],
)
def test_labels_are_kept(example, item, args, keywords):
    workload = Workload(Named(), **example, target=Y, batches=iter([item]), train_batches=[item])
    for batch in (*workload.batches, *workload.train_batches):
        assert (len(batch.args), list(batch.kwargs), batch.target.equal(Y)) == (args, keywords, True)
    assert workload.samples == 6


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"batches": [(X, Y)]}, r"batches\[0\].*labels or another input"),
        ({"batches": [X, (X, Y, Y)], "target": Y}, r"batches\[1\] has 3 parts"),
        ({"batches": [{"x": X, "label": Y, "y": Y}], "target": Y}, "each could be the labels"),
        ({"batches": [{"x": X, "species": Y}], "target": Y}, "species"),
        ({"batches": iter([])}, "used up"),
        ({"batches": {"x": X}}, "list of batches"),
    ],
)
def test_unclear_batches_are_refused(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        Workload(Named(), X, **options)


@pytest.mark.parametrize("size", [1, 3, 5, 7])
@pytest.mark.parametrize("labels", [torch.tensor, np.array, list])
def test_another_batch_size_keeps_every_sample_with_its_label(size, labels):
    def batch(rows, width):
        return Batch((torch.tensor(rows)[:, None].expand(-1, width),), {"mask": torch.ones(9)}, labels(rows))

    given = [batch([0, 1, 2, 3], 2), batch([4, 5], 6), batch([6, 7, 8, 9], 2), batch([10], 2)]
    resized = Workload.of(Named(), given).with_batch(size)
    pairs = [(int(x[0]), int(y)) for b in resized.all_batches for x, y in zip(*b.args, b.target, strict=True)]
    assert sorted(pairs) == [(row, row) for row in range(11)]
    assert resized.batch_size == size == max(batch.samples for batch in resized.all_batches)


def test_a_list_of_tensors_may_be_the_one_input():
    bare, labelled = Workload(Named(), ([X, X],), target=Y, batches=[[X, X], ([X, X], Y)]).batches
    assert [(len(batch.args), len(batch.args[0])) for batch in (bare, labelled)] == [(1, 2), (1, 2)]
    assert (bare.target, labelled.target is Y) == (None, True)


def test_a_generator_may_reuse_its_buffer():
    def refilled():
        item = {"x": torch.empty(2), "label": np.empty(2)}
        for value in range(3):
            item["x"][:] = item["label"][:] = value
            yield item

    batches = Workload(Named(), X, target=Y, batches=refilled()).batches
    assert [(batch.kwargs["x"][0], batch.target[0]) for batch in batches] == [(0, 0), (1, 1), (2, 2)]


def test_more_data_than_fits_in_memory_is_refused(monkeypatch):
    monkeypatch.setattr("bf16lab.workloads.batch.free_bytes", lambda: 1 << 20)
    with pytest.raises(ValueError, match="batches is too large to keep"):
        Workload(Named(), X, batches=itertools.repeat(X, 10_000))


def test_the_metric_of_a_model_that_takes_time_first_is_weighted_by_its_labels():
    x, y = torch.randn(5, 7, 4), torch.zeros(7, dtype=torch.long)
    x[-1, :6, 0], x[-1, 6, 0] = 99, -99
    batches = [Batch((x[:, :6],), target=y[:6]), Batch((x[:, 6:],), target=y[6:])]
    workload = Workload.of(Net(lambda m, x: x[-1] * 2), batches, metric=accuracy)
    assert compare(workload, [], **QUICK).summary["task_metric"][0] == pytest.approx(6 / 7)


def test_figures_are_means_over_all_samples():
    model, x, y = cancelling(), torch.randn(23, 32), torch.randint(32, (23,))
    x[20:] += 500
    y[:9] = model(x[:9]).argmax(-1)
    loader = DataLoader(TensorDataset(x[10:], y[10:]), batch_size=10)
    workload = Workload(model, x[:10], target=y[:10], metric=accuracy, batches=loader)
    updates = []
    study = compare(workload, BF16, on_update=updates.append, **QUICK)
    fast = optimize(model, x[:10], BF16)
    error = sum(distance(model(part), fast(part)) * len(part) for part in x.split(10)) / 23
    assert study.summary["error"][1] == pytest.approx(error, rel=1e-3)
    assert study.summary["task_metric"].tolist() == pytest.approx(
        [accuracy(m(x), y).item() for m in (model, fast)]
    )
    row = study.outputs.iloc[1]
    assert row["top1"] == pytest.approx((model(x).argmax(-1) != fast(x).argmax(-1)).float().mean())
    assert row["max_abs"] == pytest.approx((model(x) - fast(x)).abs().max().item(), rel=1e-3)
    assert "of 23" not in repr(study)
    # The speed comes before any other batch is run, and the error beside it says so.
    assert updates[1].trials[1].samples_ms
    assert "10 of 23 samples" in verdict(Run(updates[1], "bf16"), Run(updates[1], "fp32"))


def test_a_score_that_is_cut_short_says_so_everywhere(tmp_path):
    batches = [(torch.randn(4, 32), torch.arange(4))] * 3
    workload = Workload(
        cancelling(), torch.randn(4, 32), target=torch.arange(4), metric=accuracy, batches=batches
    )
    measured = compare(workload, BF16, **QUICK | {"tables": "errors"}, score_limit=1e-9)
    study = Study.from_json(measured.to_json())
    texts = [repr(study), study._repr_html_(), study.report(tmp_path / "a.html").read_text()]
    for text in [*texts, *study.summary["notes"], *study.outputs["caveat"], *study.errors["caveat"]]:
        assert "4 of 16 samples" in text
    assert verdict(Run(study, "bf16"), Run(study, "fp32")).count("4 of 16 samples") == 3


def test_unlabelled_batches_and_failing_ones_are_told():
    def forward(m, x):
        y = m.layer(x)
        assert len(x) == 4 or y.dtype == torch.float32, "too short"
        return y

    x = torch.randn(4, 32)
    workload = Workload(
        Net(forward, layer=cancelling()), x, target=torch.arange(4), metric=accuracy, batches=[x[:2]]
    )
    summary = compare(workload, BF16, **QUICK).summary
    assert "The accuracy is on 4 of 6 samples" in summary["notes"][0]
    assert summary["error"][1] == math.inf
    assert "too short" in summary["notes"][1]


def test_the_errors_of_training_are_means_over_all_samples():
    model = nn.Sequential(*cancelling(), nn.BatchNorm1d(32))
    x, y = torch.randn(14, 32), torch.randint(32, (14,))
    x[8:] += 50
    batches = [Batch((a,), target=b) for a, b in zip(x.split([8, 5, 1]), y.split([8, 5, 1]), strict=True)]
    row = compare(Workload.of(model, batches, loss=F.cross_entropy), BF16, task="training", **QUICK).summary
    low = copy.deepcopy(model)
    low, _ = optimize_training(low, torch.optim.SGD(low.parameters()), BF16)

    def step(network, batch):
        network.zero_grad()
        output = network(*batch.args)
        F.cross_entropy(output, batch.target).backward()
        return output.detach(), torch.cat([weight.grad.flatten() for weight in network.parameters()])

    errors = [list(map(distance, step(model, batch), step(low, batch))) for batch in batches[:2]]
    expected = np.average(errors, axis=0, weights=[8, 5])
    assert [row["error"][1], row["gradient_error"][1]] == pytest.approx(expected, rel=1e-3)
    assert "Batch 2 is left out" in row["notes"][1]
    assert "13 of 14 samples" in row["notes"][1]


def test_a_batch_that_the_model_refuses_is_named():
    workload = Workload(cancelling(), torch.randn(4, 32), batches=[torch.randn(4, 32), torch.randn(4, 5)])
    notes = compare(workload, [], **QUICK).summary["notes"][0]
    assert "batch 2 after the example" in notes
    assert "4 of 12 samples" in notes


def test_converge_tests_on_all_batches():
    model, x, y = nn.Linear(4, 3), torch.randn(21, 4), torch.randint(3, (21,))
    workload = Workload.of(
        model,
        [Batch((a,), target=b) for a, b in zip(x.split(2), y.split(2), strict=True)],
        loss=F.cross_entropy,
        optimizer=lambda weights: torch.optim.SGD(weights, lr=0.0),
    )
    study = compare(workload, BF16, task="training", **QUICK)
    assert study.summary["samples"].tolist() == [21, 21]
    assert set(study.gradients["caveat"]) == {"2 of 21 samples"}
    loss = converge(workload, Recipe(), steps=1, progress=False).summary["test_loss"][0]
    assert loss == pytest.approx(F.cross_entropy(model(x), y).item())


def test_tune_and_blame_see_the_last_batch():
    inputs = [torch.randn(4, 32) for _ in range(14)] + [torch.randn(4, 32) + 2000]
    workload = Workload(cancelling(), inputs[0], batches=inputs[1:])
    result = tune(workload, precisions="bf16", progress=False)
    fast = optimize(workload.model, workload.args, result.recipe)
    assert distance(workload.model(inputs[-1]), fast(inputs[-1])) < 0.01
    plain = optimize(workload.model, workload.args, BEST_BF16)
    errors = [distance(workload.model(x), plain(x)) for x in inputs]
    row = result.tried.set_index("recipe").loc[BEST_BF16.label]
    expected = [np.mean(errors), np.mean(errors[2:])]
    assert [row["error"], row["held_out_error"]] == pytest.approx(expected, rel=1e-3)
    table = blame(workload, time_limit=1e4)
    assert (table["error"].min() > 0.05, set(table["caveat"])) == (True, {""})
    assert set(blame(workload, time_limit=1e-9)["caveat"]) == {"8 of 60 samples"}


def test_tune_mends_a_layer_that_only_a_late_batch_hurts():
    model = nn.Sequential(cancelling()[0], nn.Linear(32, 32), nn.Linear(32, 32)).eval()
    inputs = [torch.randn(4, 32) for _ in range(7)] + [torch.randn(4, 32) + 2000]
    result = tune(Workload(model, inputs[0], batches=inputs[1:]), precisions="bf16", progress=False)
    assert (result.recipe.precision, result.recipe.keep_fp32) == ("bf16", ("0",))
    assert "also saw batch 7" in repr(result)


def test_tune_does_not_claim_the_budget_for_what_it_had_no_time_for(monkeypatch):
    request = Session.request

    def hurried(self, asked):
        return request(self, replace(asked, seconds=0.0) if isinstance(asked, CheckBudget) else asked)

    monkeypatch.setattr(Session, "request", hurried)
    inputs = [torch.randn(4, 32) for _ in range(9)]
    result = tune(Workload(cancelling(), inputs[0], batches=inputs[1:]), precisions="bf16", progress=False)
    assert (result.recipe, result.missed_budget) == (Recipe(), True)
    assert "checked on 12 of 36 samples" in repr(result)
    assert "12 of 36 samples" in result.plot().data[-1].hovertext
