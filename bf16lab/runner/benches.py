"""The class that serves the requests of each task."""

from bf16lab.runner.base import BaseBench
from bf16lab.runner.course import CourseBench
from bf16lab.runner.search import SearchBench

BENCHES: dict[str, type[BaseBench]] = {"inference": SearchBench, "training": CourseBench}
