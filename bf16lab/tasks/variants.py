"""A model under each recent recipe, kept for as long as memory allows."""

import gc
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic, TypeVar

import psutil
import torch
from torch import nn

from bf16lab.core.recipe import Recipe
from bf16lab.hardware.limits import free_bytes

MAX_VARIANTS = 12
#: The share of the machine's memory that variants may hold.
MEMORY_SHARE = 0.3


@dataclass
class Variant:
    """The workload's model under one recipe."""

    model: nn.Module
    setup_s: float
    held_bytes: int


V = TypeVar("V", bound=Variant)


class VariantCache(Generic[V]):
    """Builds each variant on first use. With `shares_weights`, all of them use the baseline's FP32 weights."""

    def __init__(self, build: Callable[[Recipe], V], device: torch.device, *, shares_weights: bool) -> None:
        self.build, self.device, self.shares_weights = build, device, shares_weights
        self.kept: OrderedDict[Recipe, V] = OrderedDict()

    def __getitem__(self, recipe: Recipe) -> V:
        if recipe not in self.kept:
            self._make_room()
            self.kept[recipe] = self.build(recipe)
        self.kept.move_to_end(recipe)
        return self.kept[recipe]

    def _make_room(self) -> None:
        """Drop the variants used longest ago."""
        size = self.kept[Recipe()].held_bytes if Recipe() in self.kept else 0
        shared = size if self.shares_weights else 0
        for oldest in [recipe for recipe in self.kept if recipe != Recipe()][:-1]:
            held = sum(max(variant.held_bytes - shared, 0) for variant in self.kept.values())
            room = min(
                MEMORY_SHARE * psutil.virtual_memory().total - held, free_bytes(self.device) - 2 * size
            )
            if len(self.kept) < MAX_VARIANTS and room > size:
                break
            del self.kept[oldest]
            gc.collect()
