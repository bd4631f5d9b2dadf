"""Where and how a session measures."""

import os
import sys
from dataclasses import dataclass
from pathlib import Path

import torch

from bf16lab.core.messages import require_count, unknown
from bf16lab.hardware.limits import cpu_quota
from bf16lab.hardware.topology import Topology
from bf16lab.tasks import TASKS, get_task

#: oneDNN's names for the instruction sets that a comparison can be capped at, with MKL's.
ISA_CAPS = {"AVX2": "AVX2", "AVX512_CORE": "AVX512", "AVX512_CORE_BF16": "AVX512_E3"}
_SET_BY_DASK = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MALLOC_TRIM_THRESHOLD_")


@dataclass(frozen=True)
class Settings:
    device: str | torch.device | None = None
    threads: int | None = None
    isa: str | None = None
    #: Seconds after which a request is taken to hang.
    timeout: float = 1200.0
    task: str = TASKS[0].name
    instances: int | None = None
    #: Whether an executor runs it. Its process is set up for other work, so its environment is no guide.
    hosted: bool = False

    def __post_init__(self) -> None:
        object.__setattr__(self, "isa", self.isa and self.isa.upper())
        task = get_task(self.task)
        for name in ("threads", "instances"):
            if getattr(self, name) is not None:
                require_count(name, getattr(self, name))
        if self.isa is not None and self.isa not in ISA_CAPS:
            raise unknown("isa", self.isa, ISA_CAPS)
        if self.instances and not task.allows_instances:
            allowed = " and ".join(other.name for other in TASKS if other.allows_instances)
            raise ValueError(
                f"instances= is for {allowed}. {task.name.capitalize()} is measured in one instance."
            )

    def require_device(self) -> None:
        name, _, index = str(self.device or "cpu").partition(":")
        present = torch.cuda.device_count() if name == "cuda" else name == "cpu"
        if not (index or "0").isdecimal() or int(index or 0) >= present:
            raise ValueError(f"There is no device {self.device!r} to measure on. Use 'cpu', or a CUDA GPU.")

    def placement(self) -> list[tuple[int, ...]]:
        """The CPUs of each instance, on this machine."""
        if self.instances and not hasattr(os, "sched_setaffinity"):
            raise ValueError("instances= needs Linux, to pin each instance to its cores.")
        return Topology.here().place(self.instances, self.threads) if self.instances else []

    def default_threads(self) -> int:
        """The threads for one call. torch's own default ignores a container's quota, and Dask sets it to 1."""
        return (
            Topology.here().cores if self.hosted else max(1, int(min(torch.get_num_threads(), cpu_quota())))
        )

    def environment(self) -> dict[str, str]:
        environment = {**os.environ, "PYTHONPATH": os.pathsep.join(str(Path(p).resolve()) for p in sys.path)}
        environment.pop("PYTEST_CURRENT_TEST", None)
        if self.hosted:
            for name in _SET_BY_DASK:
                environment.pop(name, None)
        # Otherwise OpenMP may start fewer threads than oneDNN has divided its work among.
        environment["OMP_DYNAMIC"] = "false"
        if self.isa:
            environment |= {"ONEDNN_MAX_CPU_ISA": self.isa, "MKL_ENABLE_INSTRUCTIONS": ISA_CAPS[self.isa]}
        if self.isa == "AVX2" and torch.backends.cpu.get_cpu_capability() == "AVX512":
            environment["ATEN_CPU_CAPABILITY"] = "avx2"
        return environment
