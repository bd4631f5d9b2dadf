"""Running out of memory or disk, losing the kernel or the network, and a long day of toggling."""

import os
import resource
import signal
import socket
import subprocess
import sys
import threading
from functools import cache
from itertools import cycle, islice, product

import psutil
import pytest
import torch
from filelock import FileLock
from helpers import BF16, Net, cnn, eventually, images, mlp

from bf16lab import Dashboard, Recipe, Study, Workload, compare, load_workload
from bf16lab.core import machine_lock
from bf16lab.core.errors import TooLargeError
from bf16lab.hardware import limits
from bf16lab.measure.fit import require_fit
from bf16lab.runner import client
from bf16lab.widgets import state

QUICK = {"time_limit": 0.02, "tables": ()}


def test_a_batch_that_cannot_fit_is_refused_with_one_that_would():
    model = Net(lambda m, x: m.layer(x.repeat(1, 1 << 18).sum(1, keepdim=True).expand(-1, 16)), layer=mlp())
    with pytest.raises(
        TooLargeError, match=r"Batch 100,000 needs about 1,5\d\d\.\d GB.* would fit"
    ) as caught:
        compare(Workload(model, torch.ones(100_000, 16)), BF16, **QUICK)
    assert caught.value.fits * 2**24 < psutil.virtual_memory().total
    assert compare(Workload(model, torch.ones(2, 16)), BF16, **QUICK).summary["status"][1] == "ok"


def test_a_model_that_works_through_its_batch_in_pieces_is_not_refused(monkeypatch):
    monkeypatch.setattr(limits, "free_bytes", lambda _: 200 << 20)
    monkeypatch.setattr("bf16lab.measure.fit._SECONDS", 120)  # On a busy machine, imports use up the default.
    model = Net(lambda m, x: torch.cat([piece.repeat(1, 1 << 14).sum(1) for piece in x.split(8)]))
    require_fit(Workload(model, torch.ones(4096, 16)), model, torch.device("cpu"), training=False, copies=1)
    with pytest.raises(TooLargeError):
        require_fit(
            Workload(model, torch.ones(64, 16)), model, torch.device("cpu"), training=False, copies=1000
        )


@pytest.mark.parametrize("name", ["resnet18", "dlrm", "bert-small"])
def test_inputs_that_cannot_fit_are_never_made(name):
    with pytest.raises(TooLargeError, match="would fit"):
        load_workload(name, batch=10**11)
    with pytest.raises(TooLargeError, match="would fit"):
        Workload(cnn(), images()).with_batch(10**12)


def test_an_allocation_that_fails_costs_its_own_row():
    model = Net(
        lambda m, x: (y := m.layer(x)) + torch.empty(1 << 50 * (y.dtype == torch.float16)).zero_()[0],
        layer=mlp(),
    )
    summary = compare(Workload(model, torch.randn(3, 16)), [Recipe(precision="fp16"), BF16], **QUICK).summary
    assert list(summary["status"]) == ["ok", "failed", "ok"]
    assert "allocate" in summary["notes"][1]


def test_a_full_disk_leaves_the_earlier_file(tmp_path):
    study = compare(Workload(mlp(), torch.randn(3, 16)), BF16, **QUICK)
    path, limit = study.save(tmp_path / "a.json"), resource.getrlimit(resource.RLIMIT_FSIZE)
    for write in (study.save, study.report):
        resource.setrlimit(resource.RLIMIT_FSIZE, (100, limit[1]))
        try:
            with pytest.raises(OSError, match=r"Could not write .*a\.json.*earlier file is intact"):
                write(path)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limit)
    assert list(tmp_path.iterdir()) == [path]
    assert Study.load(path).summary.equals(study.summary)


@pytest.mark.parametrize("instances", [None, 1] if sys.platform == "linux" else [None])
def test_a_kernel_that_is_killed_in_mid_run_leaves_nothing_behind(instances, tmp_path):
    script = f"""if True:
        import os, time, torch, bf16lab
        kernel = os.getpid()
        class Hanging(torch.nn.Linear):
            def forward(self, x):
                if torch.is_autocast_enabled("cpu") and (os.getppid() != kernel or not {instances}):
                    open("started", "w").close()
                    time.sleep(600)
                return super().forward(x)
        workload = bf16lab.Workload(Hanging(4, 4), torch.ones(2, 4))
        bf16lab.compare(workload, bf16lab.Recipe(precision="bf16"), instances={instances})
    """
    scratch = tmp_path / "tmp"
    scratch.mkdir()
    kernel = psutil.Popen(
        [sys.executable, "-c", script], cwd=tmp_path, env=os.environ | {"TMPDIR": str(scratch)}
    )
    assert eventually((tmp_path / "started").exists)
    family = kernel.children(recursive=True)
    kernel.send_signal(signal.SIGKILL)
    kernel.wait(60)

    def gone(process):
        try:
            return process.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    assert family
    assert eventually(lambda: all(map(gone, family)))
    assert [
        path.name for path in scratch.iterdir() if path.suffix != ".lock" and "torch" not in path.name
    ] == []


@pytest.mark.long
def test_an_unreachable_hub_says_so(tmp_path):
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        silent.listen()
        own = {"HF_ENDPOINT": f"http://127.0.0.1:{silent.getsockname()[1]}", "HF_HOME": str(tmp_path)}
        environment = {
            k: v for k, v in os.environ.items() if not k.startswith("HF_") and "proxy" not in k.lower()
        }
        command = [sys.executable, "-m", "bf16lab", "compare", "hf:some/model"]
        done = subprocess.run(command, env=environment | own, capture_output=True, text=True, timeout=90)
    assert done.returncode == 2
    assert "Could not get 'some/model' from the Hugging Face hub" in done.stderr


@pytest.mark.long
def test_two_hundred_toggles_leave_memory_flat(monkeypatch):
    monkeypatch.setattr(state, "_TIME_LIMIT", 0.001)
    monkeypatch.setattr(state, "_PAUSE_S", 0)
    model = torch.nn.Sequential(torch.nn.Linear(1024, 1024), torch.nn.Linear(1024, 8)).eval()
    board, used = Dashboard(Workload(model, torch.randn(2, 1024))), []
    choices = list(
        product(["none", "graph"], ["precast", "autocast", "full"], ["native", "channels_last"], ["", "1"])
    )
    for round_, choice in enumerate(islice(cycle(choices), 200)):
        for name, value in zip(("fusion", "casting", "layout", "keep_fp32"), choice, strict=True):
            board.controls.inputs[name].value = value
        if round_ % 3 == 0:
            board._state.choose(board._state.wanted, again=True)
        board.wait(120)
        used.append(
            sum(psutil.Process(pid).memory_info().rss for pid in (None, client._Shared.worker.process.pid))
        )
    assert len(board.study.trials) == 1 + len(choices)
    assert max(used[-50:]) - max(used[:100]) < 150 << 20  # Keeping each variant would add about 600 MB.


def test_one_who_measures_without_pause_does_not_starve_another(tmp_path, monkeypatch):
    monkeypatch.setattr(machine_lock, "_lock", cache(lambda name, _: FileLock(tmp_path / f"lock{name}")))
    waiting, order = threading.Event(), []

    def other():
        with machine_lock.machine_lock(waiting.set):
            order.append("other")

    thread = threading.Thread(target=other)
    with machine_lock.machine_lock():
        thread.start()
        assert waiting.wait(30)
        with machine_lock.machine_lock():
            order.append("nested")
    with machine_lock.machine_lock():
        order.append("again")
    thread.join(60)
    assert order == ["nested", "other", "again"]
