"""One measurement at a time, across all of a user's threads, kernels and workers on this machine."""

import getpass
import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import cache
from pathlib import Path

from filelock import FileLock, Timeout


@cache
def _lock(name: str, process: int) -> FileLock:
    """A fork cannot use its parent's object."""
    return FileLock(Path(tempfile.gettempdir()) / f"bf16lab-{getpass.getuser()}{name}.lock")


class CancelledError(Exception):
    """The user stopped a measurement."""


@contextmanager
def exclusive_turn(check: Callable[[], None] = lambda: None) -> Iterator[None]:
    """Wait for the machine, calling `check`, which may raise, meanwhile. A thread may nest its turns."""
    lock = _lock("", os.getpid())
    while True:
        try:
            lock.acquire(timeout=0.1)
            break
        except Timeout:
            check()
    try:
        yield
    finally:
        lock.release()


def exclusive_job() -> AbstractContextManager[object]:
    """An executor's jobs take turns whole, so that one does not load its model while another is timing."""
    return _lock("-job", os.getpid())
