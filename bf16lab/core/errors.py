"""The ways in which a measurement ends early. Code tells them apart by type, never by message."""


class CancelledError(Exception):
    """The user stopped a measurement."""

    def __str__(self) -> str:
        return "Cancelled."


class TrialError(RuntimeError):
    """One request to the worker failed. The message is the cause; the next request starts afresh."""


class WorkerKilledError(TrialError):
    """The system killed the worker, as it does when memory runs out."""


class TooLargeError(ValueError):
    """A batch cannot fit in memory. `fits` is one that would, or 0."""

    def __init__(self, message: str, fits: int = 0) -> None:
        super().__init__(message)
        self.fits = fits
