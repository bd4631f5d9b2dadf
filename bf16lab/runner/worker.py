"""The worker process. It serves its parent over its standard streams."""

import gc
import os
import queue
import shutil
import signal
import sys
import threading
import traceback

import torch

from bf16lab.core.allocation import keep_freed_memory
from bf16lab.core.errors import CancelledError, TooLargeError
from bf16lab.core.machine_lock import machine_lock
from bf16lab.core.messages import brief
from bf16lab.core.openmp import usable_threads
from bf16lab.measure.events import SCRATCH
from bf16lab.runner import transport
from bf16lab.runner.process import CANCEL
from bf16lab.runner.protocol import Load, Reply, Status
from bf16lab.tasks.evaluator import Evaluator


def device_failure() -> str:
    """The error that a GPU now gives to every call, as after a device-side assert. Only a new process cures it."""
    try:
        for index in range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0):
            if torch.cuda.memory_reserved(index):
                torch.cuda.synchronize(index)
    except RuntimeError as error:
        return brief(error)
    return ""


def main(reply_descriptor: int) -> None:
    requests, replies = os.fdopen(os.dup(0), "rb"), os.fdopen(reply_descriptor, "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)  # So that a model that reads its input gets none.
    inbox: queue.SimpleQueue[transport.Pickled] = queue.SimpleQueue()
    cancelled = threading.Event()

    def listen() -> None:
        try:
            while True:
                pickled = transport.read(requests)
                if pickled.head == CANCEL:
                    cancelled.set()
                else:
                    cancelled.clear()
                    inbox.put(pickled)
                del pickled
        finally:
            shutil.rmtree(os.environ[SCRATCH], ignore_errors=True)
            os.killpg(0, signal.SIGKILL)  # The parent is gone. No orphan goes on measuring.

    def check() -> None:
        if cancelled.is_set():
            raise CancelledError

    threading.Thread(target=listen, daemon=True).start()
    keep_freed_memory()  # For the baseline too, as it is for every graph.
    evaluator: Evaluator | None = None
    while True:
        on_error, result = Status.UNREADABLE, None
        try:
            request, threads = inbox.get().open()
            if isinstance(request, Load):
                evaluator = None
                gc.collect()
                workload = inbox.get().open()
            on_error = Status.FAILED
            torch.set_num_threads(usable_threads(threads))
            with machine_lock(check):
                if isinstance(request, Load):
                    evaluator = request.evaluator(workload)
                    evaluator.check = check
                else:
                    result = request.run(evaluator)
            reply = transport.pack(Reply(Status.OK, result))
        except TooLargeError as error:
            reply = transport.pack(Reply(Status.TOO_LARGE, error.fits, str(error)))
        except Exception as error:
            status = Status.CANCELLED if cancelled.is_set() else on_error
            reply = transport.pack(Reply(status, None, brief(error), traceback.format_exc()))
        workload = None  # Only the evaluator may keep its memory.
        if failure := device_failure():
            cause = "The GPU can run nothing more in this process."
            reply = transport.pack(Reply(Status.DEVICE_LOST, None, failure, cause))
        sys.stdout.flush()
        transport.write(replies, reply)
