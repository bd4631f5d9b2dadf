"""One measurement at a time, across all of a user's threads, kernels and workers on this machine."""

import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import cache
from pathlib import Path

from filelock import BaseFileLock, FileLock, Timeout


@cache
def _lock(name: str, process: int) -> FileLock:
    """A fork cannot use its parent's object. The user goes by number, since one in a container may have no name."""
    return FileLock(Path(tempfile.gettempdir()) / f"bf16lab-{os.getuid()}{name}.lock")


def _wait_for(lock: BaseFileLock, check: Callable[[], None]) -> None:
    while True:
        with suppress(Timeout):
            lock.acquire(timeout=0.1, poll_interval=0.01)
            return
        check()


@contextmanager
def machine_lock(check: Callable[[], None] = lambda: None) -> Iterator[None]:
    """Hold the machine for a measurement. A thread may nest this. While it waits it calls `check`, which may raise."""
    lock = _lock("", os.getpid())
    if lock.is_locked:
        lock.acquire()
    else:
        # The next in line holds a second lock, so that whoever releases the first cannot take it straight back.
        next_in_line = _lock("-next", os.getpid())
        _wait_for(next_in_line, check)
        try:
            _wait_for(lock, check)
        finally:
            next_in_line.release()
    try:
        yield
    finally:
        lock.release()


def job_lock() -> AbstractContextManager[object]:
    """The lock that an executor's job holds throughout, so that none loads its model while another is timing."""
    return _lock("-job", os.getpid())
