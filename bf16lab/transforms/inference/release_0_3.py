"""Load what release 0.3.0 wrote with `torch.save(fast)`. Its pickles name modules that have since moved."""

import sys
from types import ModuleType
from typing import Any

import torch
from torch import nn

from bf16lab.core.recipe import Recipe
from bf16lab.transforms.eager.plan import Plan
from bf16lab.transforms.inference.assembly import restore_optimized
from bf16lab.transforms.inference.setup import Setup
from bf16lab.transforms.modules.boundary import OutputForm


def _restore(
    model: nn.Module,
    plan: Plan,
    native: torch.dtype,
    forms: dict[str, OutputForm],
    notes: list[str],
    split: dict[str, str],
) -> nn.Module:
    return restore_optimized(model, Setup(plan, native, forms, tuple(notes), split).record())


def register_old_names() -> None:
    """Let `pickle` find each name where those files look for it. `Plan` is still in `transforms.eager`."""
    names: dict[str, dict[str, Any]] = {
        "bf16lab.recipe": {"Recipe": Recipe},
        "bf16lab.transforms.boundary": {"OutputForm": OutputForm},
        "bf16lab.transforms.build": {"_restore": _restore},
    }
    for path, contents in names.items():
        vars(sys.modules.setdefault(path, ModuleType(path))).update(contents)
