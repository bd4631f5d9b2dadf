import pytest
import torch
from helpers import BF16, mlp, needs_onednn

from bf16lab import Workload, compare, hardware, probe_hardware
from bf16lab.core import _onednn


@pytest.mark.parametrize(
    ("flags", "cap", "bf16", "fp16"),
    [
        (["avx2"], None, "emulated", "emulated"),
        (["avx512_f", "avx512_bw"], None, "emulated", "emulated"),
        (["avx512_bf16"], None, "native", "emulated"),
        (["avx512_bf16", "amx_bf16", "avx512_fp16"], "AVX512_CORE_AMX", "native", "native"),
        (["avx512_bf16", "amx_bf16", "avx512_fp16"], "AVX512_CORE_BF16", "native", "emulated"),
        (["avx512_bf16", "amx_bf16"], "avx512_core", "emulated", "emulated"),
        (["avx512_bf16"], "AVX2", "emulated", "emulated"),
    ],
)
def test_cpus(monkeypatch, flags, cap, bf16, fp16):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: dict.fromkeys(flags, True))
    monkeypatch.setattr(_onednn, "has_kernels", lambda dtype: True)
    monkeypatch.setenv("ONEDNN_MAX_CPU_ISA", cap or "")
    assert [hardware.support(name) for name in ("bf16", "fp16", "tf32")] == [bf16, fp16, "unsupported"]


@pytest.mark.parametrize(
    ("capability", "expected"),
    [
        ((7, 0), ["emulated", "native", "unsupported"]),
        ((7, 5), ["emulated", "native", "unsupported"]),
        ((8, 0), ["native"] * 3),
    ],
)
def test_gpus(monkeypatch, capability, expected):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    assert [hardware.support(name, "cuda") for name in ("bf16", "fp16", "tf32")] == expected


@needs_onednn
def test_the_probe_gives_evidence_once_and_quietly(capfd):
    state = torch.get_rng_state()
    machine = probe_hardware()
    assert probe_hardware() is machine
    assert torch.equal(state, torch.get_rng_state())
    assert capfd.readouterr() == ("", "")
    assert machine.capability("fp32").kernel.startswith("oneDNN")
    assert machine.capability("bf16").gflops > 0
    assert machine.support("bf16", device="cpu") == hardware.support("bf16")
    assert machine.support("bf16", device="cuda:9") == "unsupported"


@needs_onednn
def test_a_capped_comparison_really_is_capped():
    study = compare(Workload(mlp(), torch.randn(3, 16)), [BF16], isa="avx2", tables=(), time_limit=0.05)
    assert (study.machine.isa_cap, study.machine.support("bf16")) == ("AVX2", "emulated")
    assert "avx512" not in study.machine.capability("fp32").kernel
    assert "emulated" in study.summary["notes"][1]
