"""The error that keeps a module eager."""


class CaptureError(Exception):
    """The module cannot be run as a graph. The message completes "..., as"."""
