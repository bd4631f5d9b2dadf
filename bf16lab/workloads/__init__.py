"""Models with inputs: the samples, hub models, and your own."""

from bf16lab.workloads.batch import Batch
from bf16lab.workloads.catalog import SAMPLES, load_workload
from bf16lab.workloads.workload import Workload

__all__ = ["SAMPLES", "Batch", "Workload", "load_workload"]
