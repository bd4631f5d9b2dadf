"""Pure functions from a study's DataFrames to plotly figures. None of them shows anything."""

from bf16lab.plots.error import error_by_depth, exponents, spacing, tradeoff
from bf16lab.plots.speed import beside_published, by_batch, speedup, throughput, waterfall
from bf16lab.plots.time import conversions, icicle, op_time, roofline
from bf16lab.plots.training import convergence, gradient_error, phases

__all__ = [
    "beside_published",
    "by_batch",
    "convergence",
    "conversions",
    "error_by_depth",
    "exponents",
    "gradient_error",
    "icicle",
    "op_time",
    "phases",
    "roofline",
    "spacing",
    "speedup",
    "throughput",
    "tradeoff",
    "waterfall",
]
