"""From a recipe to a model. This layer needs only torch."""

from bf16lab.transforms.build import apply_recipe
from bf16lab.transforms.default import optimize
from bf16lab.transforms.report import Optimization

__all__ = ["Optimization", "apply_recipe", "optimize"]
