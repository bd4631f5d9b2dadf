"""Comparisons on executors, with a real Dask scheduler and workers on loopback."""

import json
import os
import subprocess
import sys
import threading
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from itertools import pairwise

import psutil
import pytest
import torch
from distributed import Client, LocalCluster
from helpers import BF16, Net, distance, eventually, mlp

from bf16lab import Recipe, Sweep, Workload, compare, compare_hosts, optimize, sweep
from bf16lab.core.errors import TrialError
from bf16lab.hardware.topology import Topology

QUICK = {"time_limit": 0.05, "tables": ()}
HOSTS = ["127.0.0.1", "127.0.0.2" if sys.platform == "linux" else "127.0.0.1"]


def logging_workload(folder):
    """Each trial process logs when it ran the model, and in what environment. It hangs while a file says so."""

    def forward(m, x):
        entry = [time.time(), os.getppid(), os.environ.get("MALLOC_TRIM_THRESHOLD_"), torch.get_num_threads()]
        with (folder / f"{os.getpid()}.log").open("a") as file:
            print(json.dumps(entry), file=file)
        while (folder / f"hang-{os.getppid()}").exists():
            (folder / "hanging").touch()
            time.sleep(0.05)
        return m.layer(x)

    return Workload(Net(forward, layer=mlp()), torch.randn(3, 16))


def logs(folder):
    return sorted(
        [json.loads(line) for line in path.read_text().splitlines()] for path in folder.glob("*.log")
    )


@pytest.fixture
def client(tmp_path):
    with (
        LocalCluster(n_workers=0, host="127.0.0.1", dashboard_address=None) as cluster,
        Client(cluster) as client,
    ):
        # What `dask worker` sets for a worker that it supervises.
        environment = os.environ | {"OMP_NUM_THREADS": "1", "MALLOC_TRIM_THRESHOLD_": "65536"}
        command = [
            sys.executable,
            "-m",
            "distributed.cli.dask_worker",
            cluster.scheduler_address,
            "--nthreads=2",
        ]
        command += ["--no-nanny", "--no-dashboard", f"--local-directory={tmp_path}"]
        workers = [
            psutil.Popen([*command, f"--host={host}"], env=environment, stderr=subprocess.DEVNULL)
            for host in HOSTS
        ]
        try:
            client.wait_for_workers(2, timeout=120)
            client.pids = [worker.pid for worker in workers]
            yield client
        finally:
            for worker in workers:
                worker.kill()
                worker.wait(60)


def kill_once_hanging(folder, pid):
    (folder / f"hang-{pid}").touch()

    def kill():
        eventually((folder / "hanging").exists, 300)
        psutil.Process(pid).kill()

    threading.Thread(target=kill, daemon=True).start()


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.parametrize("kind", [ThreadPoolExecutor, ProcessPoolExecutor])
def test_the_standard_executors(kind):
    model, x = Net(lambda m, x: m.layer(x) * 2, layer=mlp()), torch.randn(3, 16)
    compare(Workload(model, x), [], **QUICK)  # A fork must leave this process's worker alone.
    with kind(1) as executor:
        study = compare(Workload(model, x), BF16, executor=executor, **QUICK)
        with pytest.raises(TrialError, match="shapes cannot be multiplied"):
            compare(Workload(model, x[:, 1:]), BF16, executor=executor, **QUICK)
    assert study.summary["error"][1] == pytest.approx(
        distance(model(x), optimize(model, x, BF16)(x)), rel=1e-3
    )


@pytest.mark.skipif(len(set(HOSTS)) < 2, reason="needs two loopback addresses")
@pytest.mark.long
def test_every_host_is_measured_and_a_lost_one_costs_only_its_own_rows(client, tmp_path):
    workload, path = logging_workload(tmp_path), tmp_path / "hosts.json"
    table = compare_hosts(client, workload, BF16, **QUICK).summary
    assert table[["host", "recipe", "status"]].to_numpy().tolist() == [
        [host, recipe, "ok"] for host in HOSTS for recipe in ("fp32", "bf16")
    ]
    assert all(table["machine"])
    first, second = logs(tmp_path)
    assert {first[0][1], second[0][1]} == set(client.pids)
    assert first[-1][0] < second[0][0], "Two trials ran at once on one machine."
    assert {tuple(entry[2:]) for entry in first + second} == {(None, Topology.here().cores)}

    kill_once_hanging(tmp_path, client.pids[1])
    result = compare_hosts(client, workload, BF16, save=path, **QUICK)
    assert result.summary["status"].tolist() == ["ok", "ok", "failed"]
    assert f"The last worker on {HOSTS[1]} was lost" in repr(result)
    assert result.best["host"] == HOSTS[0]
    assert Sweep.load(path).summary.equals(result.summary)


@pytest.mark.long
def test_a_lost_workers_jobs_go_to_another(client, tmp_path):
    kill_once_hanging(tmp_path, client.pids[0])
    result = sweep(logging_workload(tmp_path), BF16, batches=[1, 2], executor=client.get_executor(), **QUICK)
    assert result.summary["status"].tolist() == ["ok"] * 4
    assert (tmp_path / "hanging").exists()
    assert len(logs(tmp_path)) == 3
    assert all(before[-1][0] < after[0][0] for before, after in pairwise(logs(tmp_path)))


def test_an_interrupted_sweep_resumes_and_never_replaces_another(tmp_path):
    def interrupt(_):
        raise KeyboardInterrupt

    def made():
        torch.manual_seed(1)
        return Workload(mlp(), torch.randn(3, 16))

    options = {"batches": [1, 2], "save": tmp_path / "sweep.json", **QUICK}
    with pytest.raises(KeyboardInterrupt) as caught:
        sweep(made(), BF16, on_update=interrupt, **options)
    updates = []
    result = sweep(made(), BF16, on_update=updates.append, **options)
    assert (len(updates), result.summary["batch"].tolist()) == (1, [1, 1, 2, 2])
    assert (
        result.points[0].study.trials[1].samples_ms == caught.value.sweep.points[0].study.trials[1].samples_ms
    )
    other, saved = made(), options["save"].read_bytes()
    other.model[0].bias.data += 1
    with pytest.raises(ValueError, match="with other weights"):
        sweep(other, BF16, **options)
    with pytest.raises(ValueError, match="other recipes: bf16"):
        sweep(made(), Recipe(precision="fp16"), **options)
    assert options["save"].read_bytes() == saved


def test_bad_executors():
    workload = Workload(mlp(), torch.randn(3, 16))
    with pytest.raises(TypeError, match="Executor"):
        compare(workload, executor="dask")
    with pytest.raises(ValueError, match="Dask"):
        sweep(workload, hosts=["a"])
    workload.model.lock = threading.Lock()
    with ThreadPoolExecutor(1) as executor, pytest.raises(ValueError, match="cannot be sent"):
        compare(workload, executor=executor)
