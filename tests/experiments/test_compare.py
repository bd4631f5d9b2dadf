"""`compare`, and the worker behind it."""

import math
import os
import signal
import subprocess
import sys
import threading
import time

import psutil
import pytest
import torch
from helpers import BF16, GRAPH, Net, cnn, distance, eventually, images, mlp
from torch import nn

from bf16lab import Recipe, Workload, compare, optimize, weigh_passes
from bf16lab.core.errors import TrialError, WorkerKilledError
from bf16lab.runner import client
from bf16lab.tasks import INFERENCE
from bf16lab.workloads import Batch

QUICK = {"time_limit": 0.05, "tables": ()}
FP16 = Recipe(precision="fp16")


def under_fp16(action):
    """A workload that calls `action` only when it runs in FP16."""

    def forward(m, x):
        y = m.layer(x)
        if y.dtype == torch.float16:
            action()
        return y

    return Workload(Net(forward, layer=mlp()), (torch.randn(3, 16),))


def test_the_summary_holds_what_optimize_gives():
    model, x = cnn(), images()
    state = torch.get_rng_state()
    study = compare(Workload(model, (x,)), time_limit=0.05)
    assert torch.equal(state, torch.get_rng_state())
    summary = study.summary
    assert list(study.recipes.values()) == [Recipe(), *INFERENCE.ladder]
    assert set(summary["status"]) == {"ok"}
    assert (summary[["median_ms", "setup_s", "peak_mb"]] > 0).all(axis=None)
    assert summary["speedup"].between(summary["speedup_low"], summary["speedup_high"]).all()
    for recipe, error in zip(study.recipes.values(), summary["error"], strict=True):
        assert error == pytest.approx(distance(model(x), optimize(model, (x,), recipe)(x)), abs=1e-6)
    assert set(study.ops["recipe"]) == set(summary["recipe"])
    for _, route in study.waterfall.groupby("route"):
        assert route["gain"].prod() == pytest.approx(summary["speedup"].iloc[-1])
    assert not study.workload.notes


def test_the_baseline_can_be_compared_with_itself():
    study = compare(Workload(mlp(), torch.randn(3, 16)), [Recipe()], **QUICK)
    assert study.labels == ["fp32", "fp32 (2)"]
    assert len(study.trials[1].samples_ms) == len(study.trials[1].baseline_ms) > 0


@pytest.mark.parametrize(
    ("action", "reason"),
    [
        (lambda: 1 / 0, "ZeroDivisionError"),
        (lambda: os.kill(os.getpid(), signal.SIGKILL), "ran out of memory"),
        (lambda: time.sleep(600), "timeout=15"),
    ],
    ids=["raises", "killed", "hangs"],
)
def test_a_failure_costs_its_own_row(action, reason):
    summary = compare(
        under_fp16(action), [BF16, FP16, Recipe(layout="channels_last")], timeout=15, **QUICK
    ).summary
    assert list(summary["status"]) == ["ok", "ok", "failed", "ok"]
    assert reason in summary["notes"][2]
    assert math.isnan(summary["speedup"][2])


def test_a_baseline_that_is_killed_raises_that_kind_of_error():
    with pytest.raises(WorkerKilledError, match=r"The baseline failed\. .*ran out of memory"):
        compare(under_fp16(lambda: os.kill(os.getpid(), signal.SIGKILL)), BF16, baseline=FP16, **QUICK)


def test_cancel_keeps_finished_trials_and_a_warm_worker():
    cancel, workload = threading.Event(), Workload(mlp(), torch.randn(3, 16))
    stop = lambda _, text: text == "timing fp16" and cancel.set()  # noqa: E731
    study = compare(workload, [BF16, FP16], cancel=cancel, progress=stop, **QUICK)
    assert list(study.summary["notes"].str.contains("Cancelled")) == [False, False, True]
    worker = client._Shared.worker
    assert compare(workload, [FP16], **QUICK).summary["status"][1] == "ok"
    assert client._Shared.worker is worker


def test_cancel_stops_a_forward_that_hangs(tmp_path):
    cancel, started = threading.Event(), tmp_path / "started"

    def cancel_once_started():
        eventually(started.exists)
        cancel.set()

    threading.Thread(target=cancel_once_started, daemon=True).start()
    study = compare(under_fp16(lambda: started.touch() or time.sleep(600)), [FP16], cancel=cancel, **QUICK)
    assert study.summary["notes"][1] == "Cancelled."


@pytest.fixture
def interruptible():
    """A process that a script starts in the background inherits SIGINT as ignored."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


def test_an_interrupt_keeps_the_finished_trials(interruptible):
    parent = os.getpid()
    workload = under_fp16(lambda: os.kill(parent, signal.SIGINT) or time.sleep(600))
    with pytest.raises(KeyboardInterrupt) as caught:
        compare(workload, [BF16, FP16], timeout=120, **QUICK)
    assert caught.value.study.labels == ["fp32", "bf16"]


def test_the_worker_never_measures_a_stale_model():
    model, x = mlp(), torch.randn(3, 16)
    workload = Workload(model, x, target=0, metric=lambda output, _: output.sum().item())
    for _ in range(2):
        assert compare(workload, [], **QUICK).summary["task_metric"][0] == pytest.approx(
            model(x).sum().item()
        )
        model[2].bias.data += 1


def test_a_script_with_its_own_class_leaves_no_orphan():
    script = """if True:
        import os, torch, bf16lab
        class Mine(torch.nn.Linear):
            def forward(self, x):
                print("noise")
                return super().forward(x)
        study = bf16lab.compare(bf16lab.Workload(Mine(4, 4).eval(), torch.ones(2, 4)), [], time_limit=0.05)
        print(study.workload.notes, bf16lab.runner.client._Shared.worker.process.pid, flush=True)
        os._exit(0)
    """
    result = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, check=True, timeout=300
    )
    notes, pid = result.stdout.split()
    assert (notes, result.stderr) == ("[]", "")
    for _ in range(200):
        if not psutil.pid_exists(int(pid)) or psutil.Process(int(pid)).status() == psutil.STATUS_ZOMBIE:
            return
        time.sleep(0.05)
    pytest.fail("The worker outlived its parent.")


def test_a_model_that_cannot_be_sent_runs_here_with_a_note():
    model, threads = cnn(), torch.get_num_threads()
    model.lock = threading.Lock()
    study = compare(Workload(model, images()), [BF16], threads=1, time_limit=0.05)
    assert "Measured in this process" in study.summary["notes"][0]
    assert (study.summary["status"][1], study.machine.threads, torch.get_num_threads()) == ("ok", 1, threads)


def test_inputs_that_do_not_fit_raise_the_models_error():
    with pytest.raises(TrialError, match="shapes cannot be multiplied"):
        compare(Workload(mlp(), torch.randn(3, 15)))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"recipes": ["bf16"]}, "Expected recipes"),
        ({"tables": ["op"]}, "'ops'"),
        ({"threads": 0}, "threads"),
        ({"device": "cuda:99"}, "no device"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        compare(Workload(mlp(), torch.randn(3, 16)), **options)


def test_noise_is_not_blamed_on_the_recipe():
    model = Net(lambda m, x: nn.functional.dropout(m.layer(x.add_(1)), 0.5), layer=mlp()).train()
    study = compare(Workload(model, torch.randn(30, 16)), [BF16], **QUICK)
    assert study.summary["error"][1] < 0.02 < study.workload.noise
    assert all(words in study.summary["notes"][0] for words in ("Two FP32 runs differ", "training mode"))


def test_an_output_whose_shape_changes_is_a_mismatch():
    model = Net(lambda m, x: x[m.layer(x)[:, 0] > 1], layer=nn.Linear(1, 1, bias=False))
    nn.init.ones_(model.layer.weight)
    row = compare(Workload(model, torch.tensor([[1.001], [2.0]])), [BF16], **QUICK).summary.iloc[1]
    assert row["error"] == math.inf
    assert "Mismatch" in row["notes"]


def test_a_bf16_model_is_measured_against_fp32():
    model, x = mlp().bfloat16(), torch.randn(3, 16).bfloat16()
    study = compare(Workload(model, x, batches=[Batch(x)]), [BF16], time_limit=0.05)
    assert set(study.ops.query("recipe == 'fp32' and op == 'linear'")["dtype"]) == {"fp32"}
    assert "rounded before" in study.summary["notes"][0]


def test_each_pass_that_fired_is_weighed():
    study = weigh_passes(Workload(cnn(), images()), GRAPH, time_limit=0.05)
    fired = set(optimize(cnn(), (images(),), GRAPH).optimization.counts)
    assert study.trials[0].recipe == GRAPH
    assert {trial.recipe.skip_passes for trial in study.trials[1:]} == {(name,) for name in fired}


def test_compile_without_a_compiler_says_what_to_install(monkeypatch, tmp_path):
    monkeypatch.setenv("CXX", str(tmp_path / "missing"))
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    row = compare(Workload(mlp(), torch.randn(3, 16)), [Recipe(fusion="compile")], **QUICK).summary.iloc[1]
    assert row["status"] == "failed"
    assert "install g++" in row["notes"]
