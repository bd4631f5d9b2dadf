"""Pure functions from a study's DataFrames to plotly figures. None of them shows anything."""

from bf16lab.plots.error import error_by_depth, exponents, spacing, tradeoff
from bf16lab.plots.speed import speedup, waterfall
from bf16lab.plots.time import conversions, icicle, op_time, roofline

__all__ = [
    "conversions",
    "error_by_depth",
    "exponents",
    "icicle",
    "op_time",
    "roofline",
    "spacing",
    "speedup",
    "tradeoff",
    "waterfall",
]
