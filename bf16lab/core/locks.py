"""A lock that a forked process can still take."""

import os
import threading
from weakref import WeakSet


class ForkSafeLock:
    """A reentrant lock. A fork gets a free one, since the thread that held it does not exist there."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        _LOCKS.add(self)

    def __enter__(self) -> None:
        self.lock.acquire()

    def __exit__(self, *_: object) -> None:
        self.lock.release()


_LOCKS: WeakSet[ForkSafeLock] = WeakSet()


def _renew_locks() -> None:
    for entry in _LOCKS:
        # A lock that the forking thread itself holds stays as it is.
        if entry.lock.acquire(blocking=False):
            entry.lock.release()
        else:
            entry.lock = threading.RLock()


os.register_at_fork(after_in_child=_renew_locks)
