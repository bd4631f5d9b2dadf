"""Several instances at once: where they are placed, and what they report."""

import json
import math
import os
import random
import signal
import sys
import time

import psutil
import pytest
import torch
from helpers import BF16, GRAPH, Net, mlp

from bf16lab import Recipe, Study, Workload, compare, reproduce, sweep
from bf16lab.hardware.limits import cpu_quota, free_bytes
from bf16lab.hardware.topology import Topology
from bf16lab.runner import client

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="instances need Linux")
two_cores = pytest.mark.skipif(Topology.here().cores < 2, reason="needs two physical cores")
COUNT = min(2, Topology.here().cores)
QUICK = {"time_limit": 0.2, "tables": ()}


def write(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)


def describe(root, sockets, cores, *, adjacent=False, interleaved=False):
    """Write /sys for a machine with two threads a core. Returns each logical CPU's socket and core."""
    total, cpus = sockets * cores, {}
    for core in range(total):
        socket = core % sockets if interleaved else core // cores
        pair = (2 * core, 2 * core + 1) if adjacent else (core, core + total)
        for cpu in pair:
            folder = f"sys/devices/system/cpu/cpu{cpu}"
            write(
                root,
                {
                    f"{folder}/topology/thread_siblings_list": "{},{}\n".format(*pair),
                    f"{folder}/node{socket}": "",
                },
            )
            cpus[cpu] = socket, core
    return cpus


def test_the_published_machine(tmp_path):
    cpus = describe(tmp_path, 8, 28)
    topology = Topology.read(tmp_path, cpus)
    assert sorted(topology.place(224)) == [(cpu,) for cpu in range(224)]
    assert topology.place(1) == [tuple(range(28))]
    assert [cpus[group[0]][0] for group in topology.place(8, 4)] == list(range(8))
    assert {8, 16, 32, 56, 112, 224} <= set(topology.splits())
    for instances, size in [(225, None), (1, 29), (9, 15)]:
        with pytest.raises(ValueError, match="own physical cores inside one NUMA node"):
            topology.place(instances, size)


@pytest.mark.parametrize("seed", range(12))
def test_instances_get_their_own_allowed_cores_in_one_node(seed, tmp_path):
    chance = random.Random(seed)
    numbering = {"adjacent": seed % 2, "interleaved": seed % 3 == 0}
    cpus = describe(tmp_path, chance.choice([1, 2, 4, 8]), chance.choice([2, 6, 12]), **numbering)
    allowed = chance.sample(sorted(cpus), chance.randint(1, len(cpus)))
    quota = chance.choice([math.inf, 1.5, 7])
    if quota < math.inf:
        write(tmp_path, {"proc/self/cgroup": "0::/\n", "sys/fs/cgroup/cpu.max": f"{quota * 1e5:.0f} 100000"})
    topology = Topology.read(tmp_path, allowed)
    most = int(min(len({cpus[cpu] for cpu in allowed}), quota))
    assert max(topology.splits()) == most
    for count in range(1, most + 1):
        groups = topology.place(count)
        used = [cpu for group in groups for cpu in group]
        assert len(groups) == count
        assert set(used) <= set(allowed)
        assert len({cpus[cpu] for cpu in used}) == len(used) <= quota
        assert all(
            len({cpus[cpu][0] for cpu in group}) == 1 and len(group) == len(groups[0]) for group in groups
        )


@pytest.mark.parametrize(
    "files",
    [
        {
            "proc/self/cgroup": "0::/pod/box\n",
            "sys/fs/cgroup/pod/box/cpu.max": "max 100000\n",
            "sys/fs/cgroup/pod/cpu.max": "250000 100000\n",
            "sys/fs/cgroup/pod/box/memory.max": "max\n",
            "sys/fs/cgroup/pod/memory.max": "5000\n",
            "sys/fs/cgroup/pod/memory.stat": "anon 1000\nfile 3000\n",
        },
        {
            "proc/self/cgroup": "4:memory:/docker/abc\n2:cpu,cpuacct:/docker/abc\n1:cpuset:/\n",
            "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us": "125000\n",
            "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us": "50000\n",
            "sys/fs/cgroup/memory/memory.limit_in_bytes": "5000\n",
            "sys/fs/cgroup/memory/memory.stat": "cache 3000\ntotal_rss 1000\n",
        },
    ],
    ids=["cgroup v2", "cgroup v1"],
)
def test_a_containers_limits(files, tmp_path):
    assert cpu_quota(tmp_path) == math.inf
    write(tmp_path, files)
    assert (cpu_quota(tmp_path), free_bytes(root=tmp_path)) == (2.5, 4000)


def in_instances(action, layer=None):
    """A workload that calls `action(result)` in the instances, and not in the worker."""
    test = os.getpid()

    def forward(m, x):
        y = m.layer(x)
        if test not in (os.getpid(), os.getppid()):
            action(y)
        return y

    return Workload(Net(forward, layer=layer or mlp()), torch.randn(3, 16))


def test_the_figures_are_those_of_pinned_instances_that_run_together(tmp_path):
    def log(y):
        start = time.monotonic()
        time.sleep(0.002)
        with (tmp_path / f"{y.dtype}-{os.getpid()}").open("a") as file:
            print(json.dumps([start, sorted(os.sched_getaffinity(0)), torch.get_num_threads()]), file=file)

    study = compare(in_instances(log), BF16, instances=COUNT, threads=1, **QUICK)
    logs = [
        [json.loads(line) for line in path.read_text().splitlines()][2:]
        for path in tmp_path.glob("*bfloat16*")
    ]
    assert sorted(own[0][1] for own in logs) == sorted(study.workload.placement)
    assert {(len(cpus), threads) for own in logs for _, cpus, threads in own} == {(1, 1)}
    assert study.trials[1].serving["calls"] == sum(map(len, logs))
    row = Study.from_json(study.to_json()).summary.iloc[1]
    assert 2 <= row["p50_ms"] <= row["p99_ms"]
    assert row["samples_per_s"] == pytest.approx(3000 * COUNT / row["median_ms"], rel=0.2)
    assert row["samples_per_s"] < 3 * COUNT / 0.002
    assert not psutil.Process(client._Shared.worker.process.pid).children()


@two_cores
def test_instances_share_the_weights(tmp_path):
    def note_memory(_):
        (tmp_path / str(os.getpid())).write_text(str(psutil.Process().memory_full_info().uss))

    layer = torch.nn.Sequential(torch.nn.Linear(16, 8192), torch.nn.Linear(8192, 8192))
    study = compare(in_instances(note_memory, layer), Recipe(), instances=2, **QUICK)
    weights_mb = 8192 * 8192 * 4 / 2**20
    assert max(int(path.read_text()) for path in tmp_path.iterdir()) / 2**20 < weights_mb / 2
    assert weights_mb < study.summary["memory_mb"][1] < 1.8 * weights_mb


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        (lambda: os.kill(os.getpid(), signal.SIGKILL), "was ended by SIGKILL"),
        (lambda: 1 / 0, "ZeroDivisionError"),
    ],
)
def test_a_dead_instance_is_reported_and_never_averaged_in(fault, reason):
    last, calls = set(Topology.here().place(COUNT)[-1]), []

    def action(y):
        calls.append(None)
        if y.dtype == torch.bfloat16 and os.sched_getaffinity(0) == last and len(calls) > 4:
            fault()

    summary = compare(in_instances(action), [BF16, Recipe()], instances=COUNT, **QUICK).summary
    assert list(summary["status"]) == ["ok", "failed", "ok"]
    assert f"Instance {COUNT} of {COUNT}" in summary["notes"][1]
    assert reason in summary["notes"][1]
    assert summary.loc[1, ["speedup", "samples_per_s", "p50_ms"]].isna().all()


def test_every_split_runs_packed_weights_on_its_threads():
    workload = Workload(mlp(512), torch.randn(256, 512))
    counts = sorted({1, COUNT})
    result = sweep(workload, GRAPH, instances=counts, time_limit=0.1, timeout=120)
    table = result.summary
    assert set(table["status"]) == {"ok"}
    assert list(table["threads"].unique()) == list(
        dict.fromkeys(len(Topology.here().place(n)[0]) for n in counts)
    )
    assert result.best["samples_per_s"] == table["samples_per_s"].max()
    assert (
        list(result.plot().data[1].x) == table.loc[table["recipe"] == GRAPH.label, "samples_per_s"].tolist()
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"instances": 10_000}, "at most"),
        ({"instances": 0}, "instances"),
        ({"instances": 1, "task": "training"}, "inference"),
    ],
)
def test_impossible_instances(options, message):
    with pytest.raises(ValueError, match=message):
        compare(Workload(mlp(), torch.randn(3, 16)), **options)


def test_the_published_experiment():
    result = reproduce("dlrm", full_size=False, time_limit=0.1)
    table = result.summary.set_index("task")
    assert table[["published_low", "published_high"]].to_numpy().tolist() == [[1.55, 2.42], [1.40, 4.26]]
    assert table["instances"].tolist() == [1, Topology.here().cores]
    assert table["batch"]["inference"] == 64
    assert table["speedup"]["training"] == result.studies["training", "dlrm"].summary["speedup"][1]
    assert all(words in repr(result) for words in ("not 28", "not 224", "Small models"))
