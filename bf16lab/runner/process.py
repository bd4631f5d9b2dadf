"""The parent's handle on one worker process."""

import os
import queue
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import suppress

from bf16lab.core.errors import CancelledError, TrialError, WorkerKilledError
from bf16lab.core.messages import ending
from bf16lab.measure.events import SCRATCH
from bf16lab.runner import transport
from bf16lab.runner.protocol import Reply

#: Sent outside the order of requests, to stop the one that is running.
CANCEL = b"cancel"
# Replies take the real stdout before any import, so that nothing printed can corrupt them.
_START = "import os; out = os.dup(1); os.dup2(2, 1); from bf16lab.runner.worker import main; main(out)"
#: How long a cancelled worker gets to stop by itself, and so stay warm.
_GRACE_S = 3.0


class WorkerProcess:
    def __init__(self, environment: dict[str, str]) -> None:
        self.log = tempfile.TemporaryFile()  # noqa: SIM115
        self.scratch = tempfile.mkdtemp(prefix="bf16lab-")
        # Its own session keeps a notebook's interrupt, which goes to the whole group, away from it.
        self.process = subprocess.Popen(
            [sys.executable, "-P", "-c", _START],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self.log,
            env=environment | {SCRATCH: self.scratch},
            start_new_session=True,
        )
        self.replies: queue.SimpleQueue[transport.Pickled | None] = queue.SimpleQueue()
        self.outbox: queue.SimpleQueue[transport.Pickled | None] = queue.SimpleQueue()
        for work in (self._listen, self._write):
            threading.Thread(target=work, daemon=True).start()

    @property
    def alive(self) -> bool:
        return self.process.poll() is None

    def _listen(self) -> None:
        assert self.process.stdout is not None
        with suppress(EOFError, ValueError), self.process.stdout as stream:
            while True:
                self.replies.put(transport.read(stream))
        self.replies.put(None)

    def _write(self) -> None:
        """Send what is queued. It has its own thread, so a worker that does not read can still be stopped."""
        assert self.process.stdin is not None
        with suppress(OSError), self.process.stdin as stream:  # The listener reports the death.
            while (pickled := self.outbox.get()) is not None:
                transport.write(stream, pickled)
                del pickled  # It holds the model's weights.

    def _send(self, *messages: transport.Pickled) -> None:
        for pickled in messages:
            self.outbox.put(pickled)

    def request(self, messages: list[transport.Pickled], cancel: threading.Event, timeout: float) -> Reply:
        self.log.seek(0)
        self.log.truncate()
        try:
            self._send(*messages)
            return self._wait(cancel, time.monotonic() + timeout, timeout)
        except BaseException:  # The streams may be in mid-message.
            self.stop()
            raise

    def _wait(self, cancel: threading.Event, deadline: float, timeout: float) -> Reply:
        asked = False
        while True:
            if cancel.is_set() and not asked:
                self._send(transport.Pickled(CANCEL, []))
                asked, deadline = True, time.monotonic() + _GRACE_S
            try:
                reply = self.replies.get(timeout=0.05)
            except queue.Empty:
                if not self.alive:  # Its forks may hold the stream open.
                    raise self._exit_error() from None
                if time.monotonic() < deadline:
                    continue
                if asked:
                    raise CancelledError from None
                raise TrialError(
                    f"No answer within timeout={timeout:g} s, so the worker was stopped."
                ) from None
            if reply is None:
                raise self._exit_error()
            return reply.open()  # type: ignore[no-any-return]

    def _exit_error(self) -> TrialError:
        """How the worker died, with the last line that it printed."""
        code = self.process.wait()
        self.log.seek(max(0, self.log.seek(0, os.SEEK_END) - 400))
        last = self.log.read().decode(errors="replace").strip().rpartition("\n")[2]
        message = f"The worker process {ending(code)}" + (f" Its last output: {last}" if last else "")
        return WorkerKilledError(message) if code == -signal.SIGKILL else TrialError(message)

    def stop(self) -> None:
        if not self.log.closed:
            with suppress(OSError):
                os.killpg(self.process.pid, signal.SIGKILL)  # With what it started, such as a compiler.
        self.process.wait()
        self.log.close()
        shutil.rmtree(self.scratch, ignore_errors=True)
        self.outbox.put(None)
