"""From a recipe to a model. This layer needs only torch."""

from bf16lab.transforms.ambient import enable_auto_mixed_precision
from bf16lab.transforms.build import apply_recipe
from bf16lab.transforms.default import optimize
from bf16lab.transforms.report import Optimization
from bf16lab.transforms.training import optimize_training

__all__ = ["Optimization", "apply_recipe", "enable_auto_mixed_precision", "optimize", "optimize_training"]
