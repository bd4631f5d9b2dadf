"""Measure the machine: a short matmul in each precision, and the kernel that ran it."""

import platform
import time
from collections.abc import Callable
from functools import cache, partial

import torch
import torch.nn.functional as F

from bf16lab import __version__
from bf16lab.core import _onednn
from bf16lab.core.machine_lock import machine_lock
from bf16lab.core.messages import brief
from bf16lab.core.modes import LOW_DTYPES, Autocast, Float32Math, synchronize
from bf16lab.core.openmp import FullTeams, usable_threads
from bf16lab.hardware import onednn_log
from bf16lab.hardware.capability import PRECISIONS, amd_architecture, isa_cap, native_flags, support
from bf16lab.hardware.machine import Capability, Device, Machine


def probe_hardware() -> Machine:
    """Measure what this machine can do in each precision.

    Returns:
        The description. The first call takes about a second, and later ones return the same answer.
    """
    with FullTeams():
        return _probe(usable_threads(torch.get_num_threads()))


@cache
def _probe(threads: int) -> Machine:
    import psutil

    with machine_lock():
        cpu, capabilities = _describe(torch.device("cpu"))
        devices = [cpu]
        for index in range(torch.cuda.device_count()):
            try:
                gpu, measured = _describe(torch.device("cuda", index))
            except Exception as error:  # It is too old for this build of torch, full, or held by another.
                why = f"not usable: {brief(error)}"
                capabilities += [
                    Capability(f"cuda:{index}", precision, "unsupported", why, "", None, None)
                    for precision in ("fp32", *PRECISIONS)
                ]
            else:
                devices.append(gpu)
                capabilities += measured
        return Machine(
            devices=tuple(devices),
            capabilities=tuple(capabilities),
            threads=threads,
            memory_gb=round(psutil.virtual_memory().total / 2**30, 1),
            isa_cap=isa_cap(),
            versions={
                "bf16lab": __version__,
                "torch": str(torch.__version__),
                "python": platform.python_version(),
                "system": f"{platform.system()} {platform.machine()}",
            },
        )


def _describe(device: torch.device) -> tuple[Device, list[Capability]]:
    described = Device(str(device), _name(device), _bandwidth(device))
    return described, [_measure(device, precision) for precision in ("fp32", *PRECISIONS)]


def _name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return str(torch.cpu.get_capabilities().get("cpu_name") or platform.machine())


def _best_seconds(work: Callable[[], object], device: torch.device, limit: float = 0.12) -> float:
    times: list[float] = []
    while len(times) < 2 or sum(times) < limit:
        start = time.perf_counter()
        work()
        synchronize(device)
        times.append(time.perf_counter() - start)
    return min(times)


def _bandwidth(device: torch.device) -> float:
    source = torch.ones(32 << 20, dtype=torch.float32, device=device)
    target = torch.empty_like(source)
    return round(2 * source.nbytes / _best_seconds(partial(target.copy_, source), device) / 1e9, 1)


def _evidence(device: torch.device, precision: str) -> str:
    if device.type == "cuda" and torch.version.hip:
        return amd_architecture(device)
    if device.type == "cuda":
        return "compute capability {}.{}".format(*torch.cuda.get_device_capability(device))
    if precision == "fp32":
        return torch.backends.cpu.get_cpu_capability()
    if precision == "tf32":
        return "CUDA only"
    flags = ", ".join(native_flags(precision)) or f"no {precision.upper()} instructions"
    return f"{flags}; oneDNN capped at {isa_cap()}" if isa_cap() else flags


def _measure(device: torch.device, precision: str) -> Capability:
    verdict = support(precision, device)
    describe = partial(Capability, str(device), precision, verdict, _evidence(device, precision))
    if verdict == "unsupported":
        return describe("", None, None)
    dtype = LOW_DTYPES.get(precision, torch.float32)
    rows, width = (4096, 4096) if device.type == "cuda" else (64 * max(4, torch.get_num_threads()), 1024)
    if verdict == "emulated":
        rows //= 4
    random = partial(torch.randn, generator=torch.Generator(device).manual_seed(0), device=device)
    with torch.no_grad(), Autocast(device.type, None), Float32Math(device.type, precision == "tf32"):
        x, weight = (random(n, width).to(dtype) for n in (rows, width))
        kernels = [partial(F.linear, x, weight)]
        if not _onednn.why_unavailable(device, dtype):
            packed = _onednn.operator("pack_linear")(weight, rows)
            kernels.append(partial(_onednn.operator("linear"), x, packed, None, "none", [], ""))
        rates = [round(2 * rows * width**2 / _best_seconds(kernel, device) / 1e9, 1) for kernel in kernels]
        with onednn_log.recording() as log:
            kernels[-1]()
    ran = [entry.implementation for entry in onednn_log.primitives(log) if entry.kind != "reorder"]
    kernel = f"oneDNN {ran[0]}" if ran else "PyTorch's own, not oneDNN"
    if device.type == "cuda":
        kernel = "hipBLAS" if torch.version.hip else "cuBLAS"
    return describe(kernel, max(rates), rates[0])
