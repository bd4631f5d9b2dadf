"""The worker process. It serves its parent over its standard streams."""

import gc
import os
import queue
import shutil
import signal
import sys
import threading
import traceback
from typing import Any

import torch

from bf16lab.core.allocation import keep_freed_memory
from bf16lab.core.machine_lock import CancelledError, exclusive_turn
from bf16lab.core.messages import brief
from bf16lab.core.openmp import usable_threads
from bf16lab.hardware.limits import TooLargeError
from bf16lab.measure.events import SCRATCH
from bf16lab.runner import transport
from bf16lab.runner.benches import BENCHES
from bf16lab.runner.process import CANCEL


def device_failure() -> str:
    """The error that a GPU now gives to every call, as after a device-side assert. Only a new process mends it."""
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
    inbox: queue.SimpleQueue[transport.Parcel] = queue.SimpleQueue()
    cancelled = threading.Event()

    def listen() -> None:
        try:
            while True:
                parcel = transport.read(requests)
                if parcel.head == CANCEL:
                    cancelled.set()
                else:
                    cancelled.clear()
                    inbox.put(parcel)
                del parcel
        finally:
            shutil.rmtree(os.environ[SCRATCH], ignore_errors=True)
            os.killpg(0, signal.SIGKILL)  # The parent is gone. No orphan goes on measuring.

    def check() -> None:
        if cancelled.is_set():
            raise CancelledError

    threading.Thread(target=listen, daemon=True).start()
    keep_freed_memory()  # For the baseline too, as it is for every graph.
    bench: Any = None
    while True:
        status = "unreadable"
        try:
            method, threads, args = inbox.get().open()
            if method == "load":
                bench = None
                gc.collect()
                args = inbox.get().open(), *args
            status = "failed"
            torch.set_num_threads(usable_threads(threads))
            with exclusive_turn(check):
                if method == "load":
                    workload, device, task, placement = args
                    bench = BENCHES[task](workload, device, placement, owned=True)
                    del workload
                    bench.check = check
                result = None if method == "load" else getattr(bench, method)(*args)
            reply = transport.pack(("ok", result))
        except TooLargeError as error:
            reply = transport.pack(("too large", (str(error), error.fits)))
        except Exception as error:
            reply = transport.pack(
                ("cancelled" if cancelled.is_set() else status, (brief(error), traceback.format_exc()))
            )
        if failure := device_failure():
            reply = transport.pack(
                ("device lost", (failure, "The GPU can run nothing more in this process."))
            )
        sys.stdout.flush()
        transport.write(replies, reply)
