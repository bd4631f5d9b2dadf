"""Run measurements in a worker process, so that no trial can take the user's kernel down."""

from bf16lab.runner.client import Session, Settings, TrialError, fingerprint, stop_worker

__all__ = ["Session", "Settings", "TrialError", "fingerprint", "stop_worker"]
