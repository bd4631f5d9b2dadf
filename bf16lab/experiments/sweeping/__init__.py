"""One comparison, repeated over batch sizes, numbers of instances, or hosts."""

from bf16lab.experiments.sweeping.result import Point, Setting, Sweep
from bf16lab.experiments.sweeping.running import compare_hosts, default_batches, sweep

__all__ = ["Point", "Setting", "Sweep", "compare_hosts", "default_batches", "sweep"]
