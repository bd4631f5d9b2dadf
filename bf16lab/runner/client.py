"""Send requests about one workload to the worker, starting and reloading it as needed."""

import atexit
import os
import pickle
import sys
import sysconfig
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from bf16lab.messages import brief, require_count, unknown
from bf16lab.runner import transport
from bf16lab.runner.base import BaseBench
from bf16lab.runner.benches import BENCHES
from bf16lab.runner.process import WorkerLostError, WorkerProcess
from bf16lab.turns import CancelledError, exclusive_turn
from bf16lab.workloads import Workload

#: oneDNN's names for the instruction sets that a comparison can be capped at, with MKL's.
ISA_CAPS = {"AVX2": "AVX2", "AVX512_CORE": "AVX512", "AVX512_CORE_BF16": "AVX512_E2"}


class TrialError(RuntimeError):
    """One request failed. The message is the cause; the next request starts afresh."""


@dataclass(frozen=True)
class Settings:
    device: str | torch.device | None = None
    threads: int | None = None
    isa: str | None = None
    #: Seconds after which a request is taken to hang.
    timeout: float = 1200.0
    task: str = "inference"

    def __post_init__(self) -> None:
        if self.task not in BENCHES:
            raise unknown("task", self.task, BENCHES)
        if self.threads is not None:
            require_count("threads", self.threads)
        if self.isa is not None and self.isa not in ISA_CAPS:
            raise unknown("isa", self.isa, ISA_CAPS)
        if self.device is not None:
            device = torch.device(self.device)
            present = torch.cuda.device_count() if device.type == "cuda" else device.type == "cpu"
            if (device.index or 0) >= present:
                raise ValueError(
                    f"There is no device {self.device!r} to measure on. Use 'cpu', or a CUDA GPU."
                )

    def environment(self) -> dict[str, str]:
        environment = {**os.environ, "PYTHONPATH": os.pathsep.join(str(Path(p).resolve()) for p in sys.path)}
        environment.pop("PYTEST_CURRENT_TEST", None)
        if self.isa:
            environment |= {"ONEDNN_MAX_CPU_ISA": self.isa, "MKL_ENABLE_INSTRUCTIONS": ISA_CAPS[self.isa]}
        if self.isa == "AVX2" and torch.backends.cpu.get_cpu_capability() == "AVX512":
            environment["ATEN_CPU_CAPABILITY"] = "avx2"
        return environment


_LIBRARIES = tuple({sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")})


def _is_library(name: str) -> bool:
    path = getattr(sys.modules.get(name), "__file__", None) or ""
    return name.partition(".")[0] in ("torch", "transformers", "bf16lab") or path.startswith(_LIBRARIES)


def _pack(workload: Workload) -> transport.Parcel:
    """The user's own classes go by value: importing them again would lose what was patched or set since."""
    kinds = {type(module) for module in workload.model.modules()}
    for kind in kinds:
        if _is_library(kind.__module__) and not _is_library(
            getattr(kind.forward, "__module__", None) or "torch"
        ):
            raise pickle.PicklingError(f"{kind.__name__}.forward has been patched")
    names = {kind.__module__ for kind in kinds if not _is_library(kind.__module__)}
    return transport.pack(workload, by_value=[sys.modules[name] for name in names if name in sys.modules])


def fingerprint(workload: Workload) -> str:
    """It changes with the model's weights, attributes and code, and with the inputs. Empty if it cannot be sent."""
    try:
        return _pack(workload).digest()
    except Exception:
        return ""


def _source_times() -> dict[str, float]:
    """When each of the user's own imported files was changed. The worker cannot reload them."""
    times = {}
    for module in list(sys.modules.values()):
        path = getattr(module, "__dict__", {}).get("__file__")
        if isinstance(path, str) and not path.startswith(_LIBRARIES):
            with suppress(OSError):
                times[path] = Path(path).stat().st_mtime
    return times


class _Shared:
    """The one worker of this process, and what it was started and loaded with."""

    lock = threading.RLock()
    worker: WorkerProcess | None = None
    started_with: object = None
    sources: dict[str, float] = {}  # noqa: RUF012
    loaded: object = None


@atexit.register
def stop_worker() -> None:
    """Free the worker's memory. The next measurement starts another."""
    worker, _Shared.worker, _Shared.loaded = _Shared.worker, None, None
    if worker is not None:
        worker.stop()


class Session:
    """Use as a context manager: sessions take turns with the worker."""

    def __init__(self, workload: Workload, settings: Settings, cancel: threading.Event | None = None) -> None:
        if not isinstance(workload, Workload):
            raise TypeError(
                f"Expected a Workload, not {type(workload).__name__}. "
                "Make one with load_workload(name) or Workload(model, args=(x,))."
            )
        if settings.task == "training" and workload.loss is None:
            raise ValueError(
                f"{workload.name} has no loss to train with. "
                "Give Workload(model, args, target=labels, loss=lambda output, target: ...)."
            )
        self.workload, self.settings, self.cancel = workload, settings, cancel or threading.Event()
        self.threads = settings.threads or torch.get_num_threads()
        self.notes: list[str] = []
        self.local: BaseBench | None = None
        self.parcel: transport.Parcel | None = None

    def __enter__(self) -> "Session":
        while not _Shared.lock.acquire(timeout=0.05):
            self._check()
        try:
            self._choose_place()
        except BaseException:
            _Shared.lock.release()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        _Shared.lock.release()

    def _check(self) -> None:
        if self.cancel.is_set():
            raise CancelledError

    def _choose_place(self) -> None:
        try:
            self.parcel = _pack(self.workload)
        except Exception as error:
            self._stay_here(brief(error))
            return
        self.identity = self.parcel.digest(), self.settings.device, self.threads, self.settings.task
        sources, started_with = _source_times(), (self.settings.environment(), Path.cwd())
        edited = any(_Shared.sources.get(path, changed) != changed for path, changed in sources.items())
        if edited or started_with != _Shared.started_with:
            stop_worker()
        _Shared.sources, _Shared.started_with = sources, started_with

    def _stay_here(self, reason: str) -> None:
        if self.settings.isa:
            raise ValueError(f"isa= needs a worker process, and the model cannot be sent to one ({reason}).")
        self.parcel = None
        self.notes.append(f"Measured in this process, since the model cannot be sent to a worker ({reason}).")

    def request(self, method: str, *args: Any) -> Any:
        """Call a method of the task's bench. Raises TrialError or CancelledError."""
        self._check()
        if self.parcel is not None:
            if _Shared.worker is None or not _Shared.worker.alive:
                stop_worker()
                _Shared.worker = WorkerProcess(self.settings.environment())
            if _Shared.loaded != self.identity:
                _Shared.loaded = None
                self._remote("load", (self.settings.device, self.settings.task), self.parcel)
                _Shared.loaded = self.identity if self.parcel else None
        if self.parcel is not None:
            return self._remote(method, args)
        with self._here():
            if self.local is None:
                self.local = BENCHES[self.settings.task](self.workload, self.settings.device, owned=False)
                self.local.check = self._check
            return getattr(self.local, method)(*args)

    def _remote(self, method: str, args: tuple[Any, ...], *more: transport.Parcel) -> Any:
        assert _Shared.worker is not None
        parcels = [transport.pack((method, self.threads, args)), *more]
        try:
            status, result = _Shared.worker.request(parcels, self.cancel, self.settings.timeout)
        except WorkerLostError as lost:
            raise TrialError(str(lost)) from None
        if status == "cancelled":
            raise CancelledError
        if status == "unreadable" and method == "load":
            self._stay_here(result[0])
        elif status != "ok":
            raise TrialError(result[0]) from RuntimeError(f"In the worker:\n{result[1]}")
        return result

    @contextmanager
    def _here(self) -> Iterator[None]:
        before = torch.get_num_threads()
        try:
            torch.set_num_threads(self.threads)
            with exclusive_turn(self._check):
                yield
        except Exception as error:
            self._check()
            raise TrialError(brief(error)) from error
        finally:
            torch.set_num_threads(before)
