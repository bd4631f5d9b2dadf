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


class CancelledError(Exception):
    """The user stopped a measurement."""


def _wait_for(lock: BaseFileLock, check: Callable[[], None]) -> None:
    while True:
        with suppress(Timeout):
            lock.acquire(timeout=0.1, poll_interval=0.01)
            return
        check()


@contextmanager
def exclusive_turn(check: Callable[[], None] = lambda: None) -> Iterator[None]:
    """Wait for the machine, calling `check`, which may raise, meanwhile. A thread may nest its turns."""
    lock = _lock("", os.getpid())
    if lock.is_locked:
        lock.acquire()
    else:
        # Whoever waits holds the door, so that the one whose turn ends cannot go straight back in.
        door = _lock("-next", os.getpid())
        _wait_for(door, check)
        try:
            _wait_for(lock, check)
        finally:
            door.release()
    try:
        yield
    finally:
        lock.release()


def exclusive_job() -> AbstractContextManager[object]:
    """An executor's jobs take turns whole, so that one does not load its model while another is timing."""
    return _lock("-job", os.getpid())
