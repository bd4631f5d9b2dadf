"""Raw measurements, and the tables that derive from them."""

from bf16lab.study.measurements import Measurements
from bf16lab.study.records import Trial, WorkloadInfo

__all__ = ["Measurements", "Trial", "WorkloadInfo"]
