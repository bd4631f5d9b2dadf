"""From a recipe to a model and optimizer that train in it."""

from bf16lab.transforms.training.api import optimize_training

__all__ = ["optimize_training"]
