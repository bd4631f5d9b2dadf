"""Tell the changes that this thread's run of a model made from those that other threads made meanwhile."""

import threading
import time
from contextlib import suppress

from bf16lab.core import trees
from bf16lab.transforms.modules.snapshot import Change


def _other_threads_time() -> dict[int, int | None]:
    """The CPU time of each other Python thread, or None where the system does not tell."""
    times: dict[int, int | None] = {}
    for thread in threading.enumerate():
        if thread is not threading.current_thread() and thread.native_id is not None:
            times[thread.native_id] = None
            # This is Linux's clock of one thread. `pthread_getcpuclockid` can crash on a thread that has ended.
            with suppress(OSError):
                times[thread.native_id] = time.clock_gettime_ns((~thread.native_id << 3) | 6)
    return times


class Authorship:
    """Make it just before the run."""

    def __init__(self) -> None:
        self.before = _other_threads_time()

    def undo_own(self, changes: list[Change]) -> None:
        """Undo the changes that are surely the run's. Another thread's write must never be lost."""
        alone = None not in self.before.values() and _other_threads_time() == self.before
        for change in changes:
            # What a forward leaves in a shared container is most often its tensors.
            if (
                alone
                or not change.route.shared
                or (change.added and all(map(trees.tensors_of, change.added)))
            ):
                change.undo()
