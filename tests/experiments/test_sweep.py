"""Other batch sizes of a workload, and sweeps over them."""

import threading

import pytest
import torch
from helpers import BF16, Net, mlp

from bf16lab import Recipe, Workload, sweep
from bf16lab.workloads import Batch


def test_another_batch_keeps_rows_and_labels_together():
    def batch(start):
        rows = torch.arange(start, start + 4)
        return Batch((rows[:, None] * torch.ones(3),), {"table": torch.ones(7), "flag": True}, rows)

    workload = Workload.of(mlp(), [batch(0), batch(4)])
    for size, rows in {2: [0, 1], 6: list(range(6)), 10: [*range(8), 0, 1]}.items():
        resized = workload.with_batch(size)
        assert resized.args[0][:, 0].tolist() == resized.target.tolist() == rows
        assert (resized.kwargs["table"].shape, resized.kwargs["flag"]) == ((7,), True)
        assert any("repeat" in note for note in resized.notes) == (size > 8)
    assert workload.batch_size == 4


def test_a_size_that_the_model_refuses_costs_only_its_point():
    def forward(m, x):
        assert len(x) != 2, "not two"
        return m.inner(x)

    workload = Workload(Net(forward, inner=mlp()), torch.randn(4, 16))
    result = sweep(workload, BF16, batches=[1, 2, 8], time_limit=0.05)
    table = result.summary
    assert table[["batch", "recipe", "status"]].to_numpy().tolist() == [
        [1, "fp32", "ok"],
        [1, "bf16", "ok"],
        [2, "fp32", "failed"],
        [8, "fp32", "ok"],
        [8, "bf16", "ok"],
    ]
    assert "not two" in repr(result)
    assert table["samples_per_s"].iloc[-1] == pytest.approx(8000 / table["median_ms"].iloc[-1])
    assert list(result.plot().data[1].y) == table.loc[table["recipe"] == "bf16", "speedup"].tolist()


def test_bf16_pays_from_where_it_stays_clearly_ahead():
    result = sweep(Workload(mlp(), torch.randn(4, 16)), BF16, batches=[1, 2, 4, 8], time_limit=0.01)
    low = result.summary["recipe"] == "bf16"
    for bounds, start in [([1.1, 0.9, 1.1, 1.2], 4), ([1.1] * 4, 1), ([1.1, 1.1, 1.1, 1.0], None)]:
        result.summary.loc[low, "speedup_low"] = bounds
        assert result.pays_from(BF16) == start


def test_cancelling_keeps_the_finished_points():
    cancel = threading.Event()
    workload = Workload(mlp(), torch.randn(4, 16))
    result = sweep(
        workload, BF16, batches=[1, 2], time_limit=0.01, cancel=cancel, on_update=lambda _: cancel.set()
    )
    assert set(result.summary["batch"]) == {1}


@pytest.mark.parametrize("batches", [[], [0], [2.5]])
def test_bad_batches(batches):
    with pytest.raises(ValueError, match="batches"):
        sweep("digits", Recipe(), batches=batches)
