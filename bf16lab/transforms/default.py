"""`optimize`, and the recipe it chooses when given none."""

import time
from dataclasses import replace
from typing import Any, TypeVar, cast

from torch import Tensor, nn

from bf16lab import hardware, metrics, trees
from bf16lab.messages import listing
from bf16lab.recipe import BEST_BF16, BEST_FP32, Recipe
from bf16lab.transforms.blame import Judge, repair
from bf16lab.transforms.build import Source, apply_recipe, prepare, report_of, run_example

Model = TypeVar("Model", bound=nn.Module)

#: The most relative error that `optimize` accepts when it chooses the recipe.
DEFAULT_BUDGET = 0.05
#: How long it may search for modules to keep in FP32 before it keeps the whole model.
SEARCH_SECONDS = 30.0


def optimize(
    model: Model,
    args: tuple[Any, ...] | Tensor = (),
    recipe: Recipe | None = None,
    *,
    kwargs: dict[str, Any] | None = None,
) -> Model:
    """A drop-in copy of `model` for inference, made for inputs like `model(*args, **kwargs)`.

    A recipe is obeyed, whatever it costs in accuracy. With none, the result is fused, uses BF16 where that
    is native, and is within 5% of FP32 on the example. Its `.optimization` says what was done.
    """
    source = prepare(model, trees.as_call(args, kwargs))
    return cast(Model, _checked(source) if recipe is None else apply_recipe(source, recipe))


def _checked(source: Source) -> nn.Module:
    if hardware.support("bf16", source.device) != "native":
        return _noted(
            apply_recipe(source, BEST_FP32), "The model stays in FP32, because BF16 is not native here."
        )
    built: list[nn.Module] = []

    def error_of(recipe: Recipe) -> float:
        def build() -> nn.Module:
            built[:] = [apply_recipe(source, recipe)]
            return built[0]

        # Calls that no graph serves run eagerly, where constants are not folded in FP32, so both are checked.
        judge = _judge(source)
        eager = judge.safely(lambda: apply_recipe(source, replace(recipe, fusion="none")))
        return max(eager, judge.safely(build)) if eager <= DEFAULT_BUDGET else eager

    if (error := error_of(BEST_BF16)) <= DEFAULT_BUDGET:
        return built[0]
    built.clear()
    fault = (
        f"plain BF16 errs by {error:.0%} on the example" if error < 1e6 else "plain BF16 fails on the example"
    )
    wide = source.widened()
    keep = repair(wide, BEST_BF16, _judge(wide), DEFAULT_BUDGET * 0.9).keep
    if keep and error_of(replace(BEST_BF16, keep_fp32=keep)) <= DEFAULT_BUDGET:
        return _noted(built[0], f"Kept in FP32, because {fault}: {listing(keep)}.")
    return _noted(apply_recipe(source, BEST_FP32), f"The model stays in FP32, because {fault}.")


def _judge(source: Source) -> Judge:
    """By relative error on the example, which is infinite where there is a new NaN or inf."""

    def score(model: nn.Module) -> float:
        return metrics.worst_error(source.seen.output, run_example(model, source), source.call[1])

    deadline = time.monotonic() + SEARCH_SECONDS
    return Judge(score, power=2, out_of_time=lambda: time.monotonic() > deadline)


def _noted(fast: nn.Module, note: str) -> nn.Module:
    report_of(fast).note(note)
    return fast
