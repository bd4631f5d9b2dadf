"""A recipe, resolved against one model."""

from collections.abc import Iterable
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cached_property

import torch
from torch import nn

from bf16lab.core.messages import unknown
from bf16lab.core.modes import LOW_DTYPES
from bf16lab.core.recipe import Recipe
from bf16lab.transforms.modules.inspection import has_scripted, own_tensors

_PASSES_OF_FOLD = ("fold_constants", "fold_batch_norm", "channels_last")


@dataclass(frozen=True)
class Plan:
    """What each part of one model computes in, and where."""

    recipe: Recipe
    device: torch.device
    #: The path of every module that computes in FP32, descendants included.
    kept: frozenset[str]
    scripted: bool = False
    #: The most error that is allowed, where the recipe was chosen for the user.
    budget: float | None = None

    @cached_property
    def low(self) -> torch.dtype | None:
        return LOW_DTYPES.get(self.recipe.precision)

    @cached_property
    def full(self) -> bool:
        return self.low is not None and self.recipe.casting == "full"

    @cached_property
    def captured(self) -> bool:
        """Whether calls run as graphs. Those accept mixed dtypes, so their eager fallback must too."""
        return self.recipe.fusion in ("fold", "graph")

    @cached_property
    def channels_last(self) -> bool:
        return self.recipe.layout == "channels_last"

    def runs(self, name: str) -> bool:
        """Whether a pass is on."""
        folding = self.recipe.fusion == "fold" and name in _PASSES_OF_FOLD
        wanted = (folding or self.recipe.fusion == "graph") and name not in self.recipe.skip_passes
        return wanted and (self.channels_last or name != "channels_last")

    @cached_property
    def autocast(self) -> torch.dtype | None:
        """A full cast needs autocast too where kept or scripted modules stay in FP32."""
        return None if self.full and not (self.kept or self.scripted) else self.low


def plan_for(model: nn.Module, recipe: Recipe, device: torch.device) -> Plan:
    """Resolve a recipe against a model, or raise `ValueError` where it does not suit that."""
    if recipe.precision == "tf32" and device.type != "cuda":
        raise ValueError(f"TF32 is for CUDA only, and the model is on {device}.")
    if recipe.kernels == "generated" and device.type != "cpu":
        raise ValueError(f"Generated kernels are for the CPU, and the model is on {device}.")
    if recipe.kernels == "generated" and (reason := recipe.why_not_generated()):
        raise ValueError(reason)
    return Plan(recipe, device, resolve_kept(model, recipe.keep_fp32), has_scripted(model))


def resolve_kept(model: nn.Module, patterns: Iterable[str]) -> frozenset[str]:
    """Every path of the modules that `patterns` name, and of the modules inside them."""
    modules = dict(model.named_modules(remove_duplicate=False))
    kept: set[nn.Module] = set()
    for pattern in patterns:
        paths = [pattern] if pattern in modules else [path for path in modules if fnmatchcase(path, pattern)]
        if not paths:
            raise unknown("module in keep_fp32", pattern, [path for path in modules if path])
        kept.update(inner for path in paths for inner in modules[path].modules())
    for module in modules.values():
        # Attention reads the weights of its `out_proj` and never calls it.
        if isinstance(module, nn.MultiheadAttention) and module.out_proj in kept:
            kept.add(module)
    return frozenset(path for path, module in modules.items() if module in kept)


def keeps_everything(model: nn.Module, kept: frozenset[str]) -> bool:
    """Whether no matmul or conv weight is left to run in low precision."""
    weighted = [
        path
        for path, module in model.named_modules()
        if any(w.ndim > 1 for w in own_tensors(module).values())
    ]
    return "" in kept or (bool(weighted) and kept.issuperset(weighted))
