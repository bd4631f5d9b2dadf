"""`optimize`, and the recipe it chooses when given none."""

from typing import Any, TypeVar, cast

from torch import Tensor, nn

from bf16lab import hardware, metrics, trees
from bf16lab.messages import brief
from bf16lab.modes import exact
from bf16lab.recipe import BEST_BF16, BEST_FP32, Recipe
from bf16lab.transforms.build import Source, apply_recipe, prepare

Model = TypeVar("Model", bound=nn.Module)

#: The most relative error that `optimize` accepts when it chooses the recipe.
DEFAULT_BUDGET = 0.05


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
    reason = "BF16 is not native on this device"
    if hardware.support("bf16", source.device) == "native":
        try:
            fast = apply_recipe(source, BEST_BF16)
            error = example_error(fast, source)
            if error <= DEFAULT_BUDGET:
                return fast
            reason = f"BF16 errs by {error:.1%} on the example"
        except Exception as failure:
            reason = f"BF16 failed with {brief(failure)}"
    fast = apply_recipe(source, BEST_FP32)
    report: Any = fast.optimization
    report.note(f"The model stays in FP32, because {reason}.")
    return fast


def example_error(fast: nn.Module, source: Source) -> float:
    """Infinite where there is a new NaN or inf."""
    args, kwargs = trees.clone(source.call)
    with exact(source.device):
        return metrics.worst_error(source.seen.output, fast(*args, **kwargs))
