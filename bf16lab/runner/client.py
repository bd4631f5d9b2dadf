"""Send requests about one workload to the worker, starting and reloading it as needed."""

import atexit
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

import torch

from bf16lab.core.errors import CancelledError, TooLargeError, TrialError
from bf16lab.core.machine_lock import machine_lock
from bf16lab.core.messages import brief
from bf16lab.core.openmp import FullTeams, usable_threads
from bf16lab.runner import transport
from bf16lab.runner.packing import pack_request, pack_workload, require_workload, source_times
from bf16lab.runner.process import WorkerProcess
from bf16lab.runner.protocol import Load, Status
from bf16lab.runner.settings import Settings
from bf16lab.tasks import get_task
from bf16lab.tasks.evaluator import Evaluator
from bf16lab.tasks.requests import Request
from bf16lab.workloads import Workload

Result = TypeVar("Result")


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
    """Stop the worker process and free its memory. The next measurement starts another."""
    worker, _Shared.worker, _Shared.loaded = _Shared.worker, None, None
    if worker is not None:
        worker.stop()


def _forget_worker() -> None:
    """Drop the handle in a forked child, since the worker is still the parent's."""
    _Shared.lock, _Shared.worker, _Shared.loaded = threading.RLock(), None, None


os.register_at_fork(after_in_child=_forget_worker)


class Session:
    """The use of the worker for one workload. As a context manager, it waits until no other session has it."""

    def __init__(self, workload: Workload, settings: Settings, cancel: threading.Event | None = None) -> None:
        require_workload(workload)
        settings.require_device()
        self.task = get_task(settings.task)
        if reason := self.task.why_unsuitable(workload):
            raise ValueError(reason)
        self.workload, self.settings, self.cancel = workload, settings, cancel or threading.Event()
        self.placement = settings.placement()
        self.threads = (
            len(self.placement[0]) if self.placement else settings.threads or settings.default_threads()
        )
        self.load = Load(self.task, settings.device, self.placement)
        self.notes: list[str] = []
        self.local: Evaluator | None = None
        self.pickled: transport.Pickled | None = None

    def __enter__(self) -> "Session":
        while not _Shared.lock.acquire(timeout=0.05):
            self._check()
        try:
            self._pack_for_worker()
        except BaseException:
            _Shared.lock.release()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        _Shared.lock.release()

    def _check(self) -> None:
        if self.cancel.is_set():
            raise CancelledError

    def _pack_for_worker(self) -> None:
        try:
            packed = pack_workload(self.workload)
        except Exception as error:
            self._use_this_process(brief(error))
            return
        self.pickled = packed.pickled
        self.identity = self.pickled.digest(), self.load, self.threads
        sources, started_with = source_times(), (self.settings.environment(), Path.cwd())
        edited = any(_Shared.sources.get(path, changed) != changed for path, changed in sources.items())
        # A fresh import is the only way back from an assignment, and the only way to empty a module's caches.
        reassigned = any(packed.settings.get(name, old) != old for name, old in _Shared.settings.items())
        if edited or reassigned or started_with != _Shared.started_with:
            stop_worker()
            _Shared.settings = {}
        _Shared.settings = _Shared.settings | packed.settings
        _Shared.sources, _Shared.started_with = sources, started_with

    def _use_this_process(self, reason: str) -> None:
        if self.settings.isa or self.placement:
            option = "instances" if self.placement else "isa"
            raise ValueError(
                f"{option}= needs a worker process, and the model cannot be sent to one ({reason})."
            )
        self.pickled = None
        self.notes.append(f"Measured in this process, since the model cannot be sent to a worker ({reason}).")

    def request(self, request: Request[Result]) -> Result:
        """Run a request on the loaded workload. Raises TrialError or CancelledError."""
        self._check()
        if self.pickled is not None:
            if _Shared.worker is None or not _Shared.worker.alive:
                stop_worker()
                _Shared.worker = WorkerProcess(self.settings.environment())
            if _Shared.loaded != self.identity:
                _Shared.loaded = None
                self._remote(self.load, self.pickled)
                _Shared.loaded = self.identity if self.pickled else None
        if self.pickled is not None:
            result: Result = self._remote(request)
            return result
        with self._in_this_process():
            if self.local is None:
                self.local = self.load.evaluator(self.workload)
                self.local.check = self._check
            return request.run(self.local)

    def _remote(self, request: Request[Any] | Load, *more: transport.Pickled) -> Any:
        assert _Shared.worker is not None
        messages = [pack_request((request, self.threads)), *more]
        reply = _Shared.worker.request(messages, self.cancel, self.settings.timeout)
        if reply.status is Status.DEVICE_LOST:
            stop_worker()
        if reply.status is Status.CANCELLED:
            raise CancelledError
        if reply.status is Status.TOO_LARGE:
            raise TooLargeError(reply.message, reply.value)
        if reply.status is Status.UNREADABLE and isinstance(request, Load):
            self._use_this_process(reply.message)
        elif reply.status is not Status.OK:
            raise TrialError(reply.message) from RuntimeError(f"In the worker:\n{reply.traceback}")
        return reply.value

    @contextmanager
    def _in_this_process(self) -> Iterator[None]:
        before = torch.get_num_threads()
        try:
            torch.set_num_threads(usable_threads(self.threads))
            with machine_lock(self._check), FullTeams():
                yield
        except TooLargeError:
            raise
        except Exception as error:
            self._check()
            raise TrialError(brief(error)) from error
        finally:
            torch.set_num_threads(before)
