"""`optimize`: from a model and an example to a fast copy."""

from typing import Any, TypeVar, cast

from torch import Tensor, nn

from bf16lab.core import trees
from bf16lab.core.recipe import Recipe
from bf16lab.transforms.inference.applying import apply_recipe
from bf16lab.transforms.inference.assembly import hold_to_budget, report_of
from bf16lab.transforms.inference.default import DEFAULT_BUDGET, apply_default_recipe
from bf16lab.transforms.inference.source import (
    copy_for_inference,
    observe_example,
)
from bf16lab.transforms.modules.coverage import Coverage

Model = TypeVar("Model", bound=nn.Module)


def optimize(
    model: Model,
    args: tuple[Any, ...] | Tensor = (),
    recipe: Recipe | None = None,
    *,
    kwargs: dict[str, Any] | None = None,
) -> Model:
    """Make a fast, drop-in copy of a model for inference.

    Args:
        model: Any module. It is left as it is, and shares its weights with the copy until either is written.
        args: The positional inputs of an example call, or its one tensor.
        recipe: What to do. It is obeyed, whatever it costs in accuracy. With none, the copy is fused, uses
            BF16 where that is native, and is held to within 5% of FP32.
        kwargs: The keyword inputs of the example call.

    Returns:
        A module of the same class, in eval mode. Its `.optimization` says what was done.
    """
    example = trees.as_call(args, kwargs)
    copied = copy_for_inference(model)
    source = observe_example(copied, example)
    # Either of these sets precision and layout on a further copy, fuses it, and proves its graphs.
    fast = apply_default_recipe(source) if recipe is None else apply_recipe(source, recipe)
    # The default was checked on the example. Calls that exercise the model more will be checked too.
    if recipe is None and report_of(fast).recipe.precision != "fp32":
        coverage = Coverage()
        coverage.is_new(example)
        hold_to_budget(fast, DEFAULT_BUDGET, coverage)
    return cast(Model, fast)
