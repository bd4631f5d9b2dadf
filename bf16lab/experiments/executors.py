"""Run whole comparisons on a `concurrent.futures.Executor`, or on the hosts of a Dask cluster."""

import os
import socket
import threading
import uuid
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Executor, Future
from contextlib import suppress
from dataclasses import replace
from queue import Empty, SimpleQueue
from typing import Any, TypeVar

import numpy as np
import torch

from bf16lab.core.errors import TrialError
from bf16lab.core.machine_lock import job_lock
from bf16lab.experiments.job import Job
from bf16lab.experiments.study import Study
from bf16lab.runner import pack_workload, stop_worker
from bf16lab.runner.transport import Pickled, memory_of
from bf16lab.workloads import Workload

Key = TypeVar("Key")
_IMPORTED_IN = os.getpid()


def _hosted(unique_id: str, workload: Pickled | str, job: Job) -> tuple[str, str]:
    """Run a job on the executor, and return the host's name and the study as JSON.

    Without `unique_id`, Dask would merge equal calls into one.
    """
    if os.getpid() != _IMPORTED_IN:
        torch.set_num_threads(1)  # A fork has none of its parent's threads, and OpenMP would wait for them.
    with job_lock():
        try:
            if isinstance(workload, Pickled):
                workload = Pickled(
                    workload.head, [np.require(raw, requirements="W") for raw in workload.buffers]
                ).open()
            hosted = replace(job, settings=replace(job.settings, hosted=True))
            return socket.gethostname(), hosted.run(workload, progress=False).to_json()
        finally:
            stop_worker()


def is_dask_client(executor: object) -> bool:
    return hasattr(executor, "get_executor") and hasattr(executor, "nthreads")


def hosts_of(client: Any) -> list[str]:
    """The hosts on which a Dask cluster has workers."""
    from distributed.comm.addressing import get_address_host

    return list(dict.fromkeys(map(get_address_host, sorted(client.nthreads()))))


def _sendable(workload: Workload | str) -> Pickled | str:
    if isinstance(workload, str):
        return workload
    try:
        pickled = pack_workload(workload).pickled
    except Exception as error:
        raise ValueError(f"{workload.name} cannot be sent to an executor: {error}") from error
    return Pickled(pickled.head, [np.frombuffer(memory_of(raw), np.uint8) for raw in pickled.buffers])


def run_all(
    executor: Any,
    workload: Workload | str,
    jobs: Mapping[Key, Job],
    cancel: threading.Event,
    host_of: Callable[[Key], str | None] = lambda _: None,
) -> Iterator[tuple[Key, str, Study | Exception]]:
    """Yield each job as it ends, with the host that ran it and its study or its error.

    On a cancel, jobs that have not begun are withdrawn. One that has begun runs on, and is not waited for.
    """
    dask = is_dask_client(executor)
    if not (dask or isinstance(executor, Executor)):
        raise TypeError(f"executor must be a concurrent.futures.Executor or a Dask Client, not {executor!r}.")
    sent, pending, ended = _sendable(workload), dict[Future[Any], Key](), SimpleQueue[Future[Any]]()
    try:
        for key, job in jobs.items():
            options = {"workers": [host_of(key)]} if host_of(key) else {}
            future = executor.submit(_hosted, uuid.uuid4().hex, sent, job, **options)
            pending[future] = key
            future.add_done_callback(ended.put)
        while pending and not cancel.is_set():
            try:
                future = ended.get(timeout=0.5)
            except Empty:
                # Dask gives a lost worker's job to another. With none left that may take it, it would wait for ever.
                present = hosts_of(executor) if dask else None
                for future, key in list(pending.items()):
                    if (
                        present is not None
                        and (host := host_of(key))
                        and host not in present
                        and not future.done()
                    ):
                        future.cancel()
                        yield pending.pop(future), host, TrialError(f"The last worker on {host} was lost.")
                continue
            if future in pending:
                key = pending.pop(future)
                yield key, *_outcome(future, host_of(key))
    finally:
        for future in pending:
            with suppress(Exception):
                future.cancel()


def _outcome(future: "Future[Any]", host: str | None) -> tuple[str, Study | Exception]:
    try:
        name, text = future.result()
        return host or name, Study.from_json(text, f"The answer of {name}")
    except Exception as error:
        return host or "", error
