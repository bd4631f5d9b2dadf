"""Find the fastest safe recipe, and the modules that stand in its way."""

from bf16lab.experiments.tuning.result import Tuning
from bf16lab.experiments.tuning.search import blame, tune

__all__ = ["Tuning", "blame", "tune"]
