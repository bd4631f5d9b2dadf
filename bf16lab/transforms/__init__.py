"""From a recipe to a model. This layer imports nothing of Jupyter, pandas or plotly."""

from bf16lab.transforms.inference.applying import apply_recipe
from bf16lab.transforms.inference.assembly import restore_optimized
from bf16lab.transforms.inference.optimize import optimize
from bf16lab.transforms.inference.release_0_3 import register_old_names
from bf16lab.transforms.report import Optimization
from bf16lab.transforms.training import optimize_training
from bf16lab.transforms.training.auto_precision import enable_auto_mixed_precision

__all__ = [
    "Optimization",
    "apply_recipe",
    "enable_auto_mixed_precision",
    "optimize",
    "optimize_training",
    "restore_optimized",
]

register_old_names()
