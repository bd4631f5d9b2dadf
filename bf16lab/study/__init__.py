"""Raw measurements, and the tables that derive from them."""

from bf16lab.study.records import Trial, WorkloadInfo
from bf16lab.study.study import Study

__all__ = ["Study", "Trial", "WorkloadInfo"]
