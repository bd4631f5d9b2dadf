"""The recipe that `optimize` chooses when it is given none."""

import time
from dataclasses import replace
from functools import cache

from torch import nn

from bf16lab import hardware, metrics
from bf16lab.core.messages import listing
from bf16lab.core.recipe import BEST_BF16, BEST_FP32, Recipe
from bf16lab.transforms.inference.applying import apply_recipe
from bf16lab.transforms.inference.assembly import report_of
from bf16lab.transforms.inference.blame import Judge, repair
from bf16lab.transforms.inference.source import ObservedModel, run_example

#: The most relative error that `optimize` accepts when it chooses the recipe.
DEFAULT_BUDGET = 0.05
#: How long it may search for modules to keep in FP32 before it keeps the whole model.
SEARCH_SECONDS = 30.0


def apply_default_recipe(source: ObservedModel) -> nn.Module:
    """The fused model with the most BF16 that is within `DEFAULT_BUDGET` on the example."""
    if hardware.support("bf16", source.device) != "native":
        return _noted(
            apply_recipe(source, BEST_FP32), "The model stays in FP32, because BF16 is not native here."
        )
    fast, error = _attempt(source, BEST_BF16)
    if fast is not None:
        return fast
    fault = (
        f"plain BF16 errs by {error:.0%} on the example" if error < 1e6 else "plain BF16 fails on the example"
    )
    wide = source.widened()
    keep = repair(wide, BEST_BF16, _judge(wide), DEFAULT_BUDGET * 0.9).keep
    if keep and (fast := _attempt(source, replace(BEST_BF16, keep_fp32=keep))[0]) is not None:
        return _noted(fast, f"Kept in FP32, because {fault}: {listing(keep)}.")
    return _noted(apply_recipe(source, BEST_FP32), f"The model stays in FP32, because {fault}.")


def _attempt(source: ObservedModel, recipe: Recipe) -> tuple[nn.Module | None, float]:
    """The recipe's model if it is within the budget, and its error.

    Calls that no graph serves run eagerly, where constants are not folded in FP32, so both ways are checked.
    """
    judge, build = _judge(source), cache(lambda: apply_recipe(source, recipe))
    error = judge.safely(lambda: apply_recipe(source, replace(recipe, fusion="none", layout="native")))
    if error <= DEFAULT_BUDGET:
        error = max(error, judge.safely(build))
    return build() if error <= DEFAULT_BUDGET else None, error


def _judge(source: ObservedModel) -> Judge:
    """Score models by their relative error on the example. A new NaN or inf makes that infinite."""

    def score(model: nn.Module) -> float:
        return metrics.worst_error(source.seen.output, run_example(model, source), source.call[1])

    deadline = time.monotonic() + SEARCH_SECONDS
    return Judge(score, power=2, out_of_time=lambda: time.monotonic() > deadline)


def _noted(fast: nn.Module, note: str) -> nn.Module:
    report_of(fast).note(note)
    return fast
