"""From a recipe to a model. This layer needs only torch."""

from bf16lab.transforms.inference.assembly import apply_recipe
from bf16lab.transforms.inference.optimize import optimize
from bf16lab.transforms.report import Optimization
from bf16lab.transforms.training import optimize_training
from bf16lab.transforms.training.auto_precision import enable_auto_mixed_precision

__all__ = ["Optimization", "apply_recipe", "enable_auto_mixed_precision", "optimize", "optimize_training"]
