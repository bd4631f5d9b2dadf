"""Run the FP32 model in step with another, one module call at a time, so that no activations pile up."""

import queue
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import nn

from bf16lab.core import trees
from bf16lab.core.modes import Autocast
from bf16lab.core.trees import Call
from bf16lab.measure.taps import tapped_modules
from bf16lab.transforms.modules.casting import Forward

_END = ("end", "", None)


class _StoppedError(Exception):
    pass


class PausedRun:
    """The FP32 run, paused in a thread of its own whenever it enters or leaves a module."""

    def __init__(self, model: nn.Module, call: Call, device: torch.device) -> None:
        self._orders: queue.SimpleQueue[bool] = queue.SimpleQueue()
        self._events: queue.SimpleQueue[tuple[str, str, Any]] = queue.SimpleQueue()
        self._pending: tuple[str, str, Any] | None = None
        threads = torch.get_num_threads()
        self._thread = threading.Thread(target=self._run, args=(model, call, device, threads), daemon=True)
        self._thread.start()

    def _run(self, model: nn.Module, call: Call, device: torch.device, threads: int) -> None:
        def pause(*event: Any) -> None:
            self._events.put(event)
            if not self._orders.get():
                raise _StoppedError

        def tap(path: str, forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
            pause("enter", path, (args, kwargs))
            output = forward(*args, **kwargs)
            pause("exit", path, output)
            return output

        try:
            torch.set_num_threads(threads)
            with (
                suppress(_StoppedError),
                torch.no_grad(),
                Autocast(device.type, None),
                tapped_modules(model, tap),
            ):
                if self._orders.get():
                    model(*call[0], **call[1])
        finally:
            self._events.put(_END)

    def _next(self) -> tuple[str, str, Any]:
        if self._pending is None:
            self._orders.put(True)
            self._pending = self._events.get()
        event = self._pending
        self._pending = _END if event is _END else None
        return event

    def enter(self, path: str) -> Call | None:
        """A copy of the inputs of the next call of `path` from the current module, if FP32 makes one."""
        while (event := self._next())[0] == "enter":
            if event[1] == path:
                return trees.clone(event[2])  # type: ignore[no-any-return]
            self.leave()
        self._pending = event
        return None

    def leave(self) -> Any:
        """Run the current module to its end. The output is valid until the next step."""
        while (event := self._next())[0] == "enter":
            self.leave()
        return event[2]

    def close(self) -> None:
        self._orders.put(False)
        self._thread.join()


@contextmanager
def in_lockstep(model: nn.Module, call: Call, device: torch.device) -> Iterator[PausedRun]:
    """`model` may be changed. Attention's fast path is off meanwhile, since it skips the inner modules."""
    fast_path = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    reference = PausedRun(model, call, device)
    try:
        yield reference
    finally:
        reference.close()
        torch.backends.mha.set_fastpath_enabled(fast_path)
