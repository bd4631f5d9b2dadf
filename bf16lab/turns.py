"""One measurement at a time, across all of a user's threads, kernels and workers on this machine."""

import getpass
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

_LOCK = FileLock(Path(tempfile.gettempdir()) / f"bf16lab-{getpass.getuser()}.lock")


class CancelledError(Exception):
    """The user stopped a measurement."""


@contextmanager
def exclusive_turn(check: Callable[[], None] = lambda: None) -> Iterator[None]:
    """Wait for the machine, calling `check`, which may raise, meanwhile. A thread may nest its turns."""
    while True:
        try:
            _LOCK.acquire(timeout=0.1)
            break
        except Timeout:
            check()
    try:
        yield
    finally:
        _LOCK.release()
