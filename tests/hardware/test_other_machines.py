"""Machines that are not this one: other GPUs and CPUs, containers, and limits on OpenMP. Most are small fakes."""

import getpass
import json
import os
import subprocess
import sys
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace

import pytest
import torch
from helpers import BF16, Net, mlp
from torch.overrides import TorchFunctionMode

from bf16lab import Recipe, Workload, compare, hardware, load_workload
from bf16lab.core import _onednn, _torch, machine_lock
from bf16lab.hardware import probe
from bf16lab.measure.events import Event
from bf16lab.runner import Settings
from bf16lab.transforms.graph.backends.cuda import replay


@pytest.mark.parametrize(
    ("architecture", "expected"),
    [
        ("gfx906", ["emulated", "native", "unsupported"]),
        ("gfx1030", ["emulated", "native", "unsupported"]),
        ("gfx90a:sramecc+:xnack-", ["native", "native", "unsupported"]),
        ("gfx1100", ["native", "native", "unsupported"]),
        ("gfx942", ["native"] * 3),
    ],
)
def test_amd_gpus(monkeypatch, architecture, expected):
    monkeypatch.setattr(torch.version, "hip", "7.0")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(
        torch.cuda, "get_device_properties", lambda _: SimpleNamespace(gcnArchName=architecture)
    )
    assert [hardware.support(name, "cuda") for name in ("bf16", "fp16", "tf32")] == expected


def test_fp16_on_arm_needs_no_onednn(monkeypatch):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"neon": True, "fp16_arith": True})
    monkeypatch.setattr(_onednn, "has_kernels", lambda dtype: False)
    assert (hardware.support("fp16"), hardware.support("bf16")) == ("native", "emulated")


def test_a_gpu_that_torch_cannot_use_costs_only_its_own_rows(monkeypatch):
    def no_kernels(_):
        raise RuntimeError("no kernel image is available")

    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "get_device_name", no_kernels)
    with Watching() as states:
        machine = probe._probe.__wrapped__(1)
    assert (machine.support("fp32"), machine.support("fp32", "cuda")) == ("native", "unsupported")
    assert "no kernel image" in repr(machine)
    assert len(states.seen) == 1


def test_a_device_side_assert_costs_its_own_row():
    def forward(m, x):
        def fail(*_):
            raise RuntimeError("CUDA error: device-side assert triggered")

        y, cuda = m.layer(x), sys.modules["torch.cuda"]
        if y.dtype == torch.float16:
            cuda.is_initialized = cuda.device_count = cuda.memory_reserved = lambda *_: 1
            cuda.synchronize = fail
        return fail() if cuda.is_initialized() else y

    workload = Workload(Net(forward, layer=mlp()), torch.randn(3, 16))
    study = compare(workload, [Recipe(precision="fp16"), BF16], tables=(), time_limit=0.02, progress=False)
    assert (list(study.summary["status"]), study.workload.notes) == (["ok", "failed", "ok"], [])
    assert "device-side assert" in study.summary["notes"][1]


def test_a_replay_warms_up_on_the_stream_that_it_records_on(monkeypatch):
    class Stream:
        def wait_stream(self, other):
            pass

    streams, used = [Stream()], []

    @contextmanager
    def on(stream):
        streams.append(stream)
        yield
        streams.pop()

    fakes = {
        "Stream": Stream,
        "stream": on,
        "current_stream": lambda: streams[-1],
        "graph": lambda _, stream, **__: on(stream),
        "CUDAGraph": lambda: SimpleNamespace(replay=nullcontext),
        "Event": lambda: SimpleNamespace(wait=nullcontext, record=nullcontext),
        "set_sync_debug_mode": pytest.fail,
    }
    for name, fake in fakes.items():
        monkeypatch.setattr(torch.cuda, name, fake)
    replay._Recording(lambda x: used.append(streams[-1]) or x * 2, [torch.ones(2)])
    assert used[0] is used[1] is not streams[0]
    with pytest.raises(RuntimeError, match="waits for the GPU"):
        replay._Recording(lambda x: x * x.sum().item(), [torch.ones(2)])


def test_only_operators_that_wait_for_the_device_are_refused():
    x = torch.arange(4.0)
    with _torch.NoHostSync():
        (x * 2)[torch.tensor([0, 1])].relu()
    for wait in (x.nonzero, lambda: x[x > 1], lambda: x.to("meta")):
        with pytest.raises(RuntimeError, match="waits for the GPU"), _torch.NoHostSync():
            wait()


def test_a_user_without_a_name_gets_a_turn(monkeypatch):
    monkeypatch.setattr(getpass, "getuser", lambda: {}["uid not found"])
    assert machine_lock._lock.__wrapped__("", 0).lock_file


def test_the_bf16_cap_leaves_mkl_its_bf16_instructions():
    assert Settings(isa="avx512_core_bf16").environment()["MKL_ENABLE_INSTRUCTIONS"] == "AVX512_E3"


@pytest.mark.parametrize("name", ["long int", "long", "long long"])
def test_each_compilers_name_for_int64(name):
    event = Event(
        "aten::embedding", 0, 1, {"Input type": [name], "Input Dims": [[2]], "Input Strides": [[1]]}
    )
    assert [tensor.dtype for tensor in event.tensors] == ["int64"]


class Watching(TorchFunctionMode):
    """Collects the states of the global generator that another thread could have seen."""

    def __init__(self):
        super().__init__()
        self.seen = set()

    def __torch_function__(self, func, types, args=(), kwargs=None):
        self.seen.add(torch.get_rng_state().numpy().tobytes())
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize("name", ["tiny-gpt", "resnet18", "dlrm"])
def test_samples_are_repeatable_without_the_global_generator(name):
    options, before = {"table_rows": 10} if name == "dlrm" else {}, torch.get_rng_state()
    with Watching() as states:
        first = load_workload(name, seed=3, **options)
    assert states.seen == {before.numpy().tobytes()}
    torch.rand(1)
    again = load_workload(name, seed=3, **options)
    torch.testing.assert_close([first.args, first.model.state_dict()], [again.args, again.model.state_dict()])


def test_a_hub_model_of_an_unknown_class_is_refused(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "bert", "architectures": ["BertForRanking"]}')
    (tmp_path / "model.safetensors").touch()
    with pytest.raises(ValueError, match="BertForRanking, a class that transformers"):
        load_workload(tmp_path)


def test_the_command_imports_from_the_current_folder_and_is_right_under_a_thread_limit(tmp_path):
    (tmp_path / "sizes.py").write_text("WIDTH = 256")
    (tmp_path / "models").mkdir()
    (tmp_path / "models/mine.py").write_text(
        "import torch, bf16lab\nfrom sizes import WIDTH\n"
        "layers = [m for _ in range(8) for m in (torch.nn.Linear(WIDTH, WIDTH), torch.nn.LayerNorm(WIDTH))]\n"
        "def make(): return bf16lab.Workload(torch.nn.Sequential(*layers).eval(), torch.randn(32, WIDTH))"
    )
    command = [sys.executable, "-P", "-m", "bf16lab", "compare", "models/mine.py:make", "--json", "--tables"]
    command += ["--recipe", "graph", "--threads", "2", "--time-limit", "0.05"]
    limits = {"OMP_THREAD_LIMIT": "1", "OMP_DYNAMIC": "true"}
    done = subprocess.run(command, cwd=tmp_path, env=os.environ | limits, capture_output=True, timeout=300)
    answer = json.loads(done.stdout)
    assert answer["summary"][1]["error"] < 1e-4
    assert answer["machine"]["threads"] == 1
    assert "1 of the 2 threads" in answer["workload"]["notes"][0]
