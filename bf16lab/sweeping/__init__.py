"""One comparison, repeated over batch sizes."""

from bf16lab.sweeping.result import Point, Sweep
from bf16lab.sweeping.running import default_batches, sweep

__all__ = ["Point", "Sweep", "default_batches", "sweep"]
