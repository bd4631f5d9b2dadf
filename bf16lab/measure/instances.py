"""Run a model in several pinned processes at once. They are forks, so they share one copy of its weights."""

import ctypes
import multiprocessing
import os
import statistics
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from multiprocessing.connection import Connection, wait
from typing import Any

import numpy as np
import psutil

from bf16lab.core.messages import brief, ending
from bf16lab.measure.timing import Clock

ROUNDS = 6
_OMP_PAUSE_HARD = 2


class InstanceError(RuntimeError):
    """An instance died or raised. What the others measured is then not the throughput that was asked for."""


def _serve(clock: Clock, cpus: Sequence[int], line: Connection, others: Sequence[Connection]) -> None:
    """For each window, reply with the calls made inside it, and each call's milliseconds."""
    for other in others:
        other.close()
    try:
        os.sched_setaffinity(0, cpus)
        clock()
        line.send(clock())
        while True:
            start, end = line.recv()
            time.sleep(max(0.0, start - time.monotonic()))
            latencies, before, now = [], start, start
            while now < end:
                latencies.append(clock())
                before, now = now, time.monotonic()
            # The last call counts by its share that lies inside the window.
            line.send((len(latencies) - (now - end) / (now - before), latencies))
    except Exception as error:
        with suppress(OSError):
            line.send(InstanceError(f"raised {brief(error)}"))


class Instances:
    """A context manager. Between windows the instances sleep, so that two groups can take turns."""

    def __init__(self, clock: Clock, placement: Sequence[Sequence[int]], check: Callable[[], None]) -> None:
        self.clock, self.placement, self.check = clock, placement, check
        self.processes: dict[Connection, Any] = {}
        #: For each window, the milliseconds that one instance took for a call, on average.
        self.rounds_ms: list[float] = []
        self.latencies_ms: list[float] = []

    def __enter__(self) -> "Instances":
        # A fork has none of its parent's threads, and GNU OpenMP would wait for them for ever.
        if pause := getattr(ctypes.CDLL(None), "omp_pause_resource_all", None):
            pause(_OMP_PAUSE_HARD)
        context = multiprocessing.get_context("fork")
        try:
            for cpus in self.placement:
                ours, theirs = context.Pipe()
                process = context.Process(
                    target=_serve, args=(self.clock, cpus, theirs, [ours, *self.processes])
                )
                process.start()
                self.processes[ours] = process
                theirs.close()
            self.warm_ms: float = max(self._replies())
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        for line, process in self.processes.items():
            process.kill()
            process.join()
            line.close()

    def _replies(self) -> list[Any]:
        replies: dict[Any, Any] = {}
        while waiting := [line for line in self.processes if line not in replies]:
            self.check()
            for line in list[Any](wait(waiting, timeout=0.1)):
                try:
                    replies[line] = line.recv()
                except (EOFError, OSError):
                    self.processes[line].join()
                    replies[line] = InstanceError(ending(self.processes[line].exitcode))
                if isinstance(replies[line], InstanceError):
                    number = list(self.processes).index(line) + 1
                    raise InstanceError(f"Instance {number} of {len(self.placement)} {replies[line]}")
        return list(replies.values())

    def run(self, seconds: float) -> None:
        """One window, which starts and ends at the same moment for all."""
        start = time.monotonic() + 0.01 + 2e-4 * len(self.processes)
        for line in self.processes:
            with suppress(OSError):  # Its reply will tell of its death.
                line.send((start, start + seconds))
        calls, latencies = zip(*self._replies(), strict=True)
        self.rounds_ms.append(1e3 * seconds / statistics.fmean(calls))
        self.latencies_ms += [ms for own in latencies for ms in own]

    def figures(self, shared_bytes: int) -> dict[str, float]:
        """The latency of all calls so far, and the weights plus what each instance holds alone."""
        own = sum(psutil.Process(process.pid).memory_full_info().uss for process in self.processes.values())
        p50, p99 = map(float, np.percentile(self.latencies_ms, [50, 99]))
        return {
            "p50_ms": p50,
            "p99_ms": p99,
            "calls": len(self.latencies_ms),
            "memory_mb": (shared_bytes + own) / 2**20,
        }


def take_turns(groups: Sequence[Instances], time_limit: float) -> None:
    """Give each group the same number of windows, swapping which goes first. A window holds three calls or more."""
    order, start = list(groups), time.monotonic()
    for done in range(ROUNDS):
        if done >= 2 and time.monotonic() > start + 1.5 * time_limit:
            return
        for group in order:
            group.run(max(min(0.5, time_limit / ROUNDS / len(groups)), 3e-3 * group.warm_ms))
        order.reverse()
