"""Send requests about one workload to the worker, starting and reloading it as needed."""

import atexit
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from bf16lab.core.machine_lock import CancelledError, exclusive_turn
from bf16lab.core.messages import brief
from bf16lab.core.openmp import FullTeams, usable_threads
from bf16lab.hardware.limits import TooLargeError
from bf16lab.runner import transport
from bf16lab.runner.base import BaseBench
from bf16lab.runner.benches import BENCHES
from bf16lab.runner.packing import pack_request, pack_workload, require_workload, source_times
from bf16lab.runner.process import WorkerLostError, WorkerProcess
from bf16lab.runner.settings import Settings
from bf16lab.workloads import Workload


class TrialError(RuntimeError):
    """One request failed. The message is the cause; the next request starts afresh."""


class _Shared:
    """The one worker of this process, and what it was started and loaded with."""

    lock = threading.RLock()
    worker: WorkerProcess | None = None
    started_with: object = None
    sources: dict[str, float] = {}  # noqa: RUF012
    settings: dict[str, str] = {}  # noqa: RUF012
    loaded: object = None


@atexit.register
def stop_worker() -> None:
    """Free the worker's memory. The next measurement starts another."""
    worker, _Shared.worker, _Shared.loaded = _Shared.worker, None, None
    if worker is not None:
        worker.stop()


def _forget_worker() -> None:
    """In a fork, the worker is still the parent's."""
    _Shared.lock, _Shared.worker, _Shared.loaded = threading.RLock(), None, None


os.register_at_fork(after_in_child=_forget_worker)


class Session:
    """Use as a context manager: sessions take turns with the worker."""

    def __init__(self, workload: Workload, settings: Settings, cancel: threading.Event | None = None) -> None:
        require_workload(workload)
        settings.require_device()
        if settings.task == "training" and workload.loss is None:
            raise ValueError(
                f"{workload.name} has no loss to train with. "
                "Give Workload(model, args, target=labels, loss=lambda output, target: ...)."
            )
        self.workload, self.settings, self.cancel = workload, settings, cancel or threading.Event()
        self.placement = settings.placement()
        self.threads = (
            len(self.placement[0]) if self.placement else settings.threads or settings.default_threads()
        )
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
            packed = pack_workload(self.workload)
        except Exception as error:
            self._stay_here(brief(error))
            return
        self.parcel = packed.parcel
        self.identity = (
            self.parcel.digest(),
            self.settings.device,
            self.threads,
            self.settings.task,
            self.placement,
        )
        sources, started_with = source_times(), (self.settings.environment(), Path.cwd())
        edited = any(_Shared.sources.get(path, changed) != changed for path, changed in sources.items())
        # A fresh import is the only way back from an assignment, and the only way to empty a module's caches.
        reassigned = any(packed.settings.get(name, old) != old for name, old in _Shared.settings.items())
        if edited or reassigned or started_with != _Shared.started_with:
            stop_worker()
            _Shared.settings = {}
        _Shared.settings = _Shared.settings | packed.settings
        _Shared.sources, _Shared.started_with = sources, started_with

    def _stay_here(self, reason: str) -> None:
        if self.settings.isa or self.placement:
            option = "instances" if self.placement else "isa"
            raise ValueError(
                f"{option}= needs a worker process, and the model cannot be sent to one ({reason})."
            )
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
                self._remote("load", (self.settings.device, self.settings.task, self.placement), self.parcel)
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
        parcels = [pack_request((method, self.threads, args)), *more]
        try:
            status, result = _Shared.worker.request(parcels, self.cancel, self.settings.timeout)
        except WorkerLostError as lost:
            raise TrialError(str(lost)) from None
        if status == "device lost":
            stop_worker()
        if status == "cancelled":
            raise CancelledError
        if status == "too large":
            raise TooLargeError(*result)
        if status == "unreadable" and method == "load":
            self._stay_here(result[0])
        elif status != "ok":
            raise TrialError(result[0]) from RuntimeError(f"In the worker:\n{result[1]}")
        return result

    @contextmanager
    def _here(self) -> Iterator[None]:
        before = torch.get_num_threads()
        try:
            torch.set_num_threads(usable_threads(self.threads))
            with exclusive_turn(self._check), FullTeams():
                yield
        except TooLargeError:
            raise
        except Exception as error:
            self._check()
            raise TrialError(brief(error)) from error
        finally:
            torch.set_num_threads(before)
