"""Run measurements in a worker process, so that no trial can take the user's kernel down."""

from bf16lab.runner.client import Session, stop_worker
from bf16lab.runner.packing import fingerprint, pack_workload, require_workload
from bf16lab.runner.settings import Settings

__all__ = ["Session", "Settings", "fingerprint", "pack_workload", "require_workload", "stop_worker"]
