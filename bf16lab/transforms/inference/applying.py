"""Apply one recipe to an observed model."""

import traceback
from dataclasses import replace

from torch import nn

from bf16lab.core.messages import listing, place
from bf16lab.core.recipe import Recipe
from bf16lab.transforms.eager.plan import keeps_everything, plan_for, resolve_kept
from bf16lab.transforms.inference.assembly import assemble, regions_of
from bf16lab.transforms.inference.setup import Setup
from bf16lab.transforms.inference.source import ObservedModel, run_example
from bf16lab.transforms.modules.observe import why_not_a_graph

_NO_KERNEL = (
    "not implemented for",
    "unsupported dtype",
    "only supported for",
    "could not create a primitive",
)


def apply_recipe(source: ObservedModel, recipe: Recipe, *, primed: bool = True) -> nn.Module:
    """Make the optimized model.

    Args:
        source: The observed model, with which the result shares its FP32 weights.
        recipe: What to do. Where that cannot be done, the result's notes say so.
        primed: Whether to run the example, which builds the graphs and finds layers that lack a kernel.

    Returns:
        The optimized model.
    """
    setup = _setup_for(source, recipe)
    while True:
        fast = assemble(source.exact, setup, source.seen)
        if not primed:
            return fast
        try:
            with regions_of(fast).first_call(source.seen, source.call):
                run_example(fast, source)
        except Exception as error:
            path = _failing_module(fast, error)
            if setup.plan.low is None or path in setup.plan.kept or not _lacks_kernel(error):
                if recipe.fusion == "compile" and setup.plan.low is not None and not path:
                    # Compiled code hides which module raised. If the fault is the model's, this names it.
                    apply_recipe(source, replace(recipe, fusion="none"))
                error.add_note(f"Raised in {place(path)}, under {setup.plan.recipe!r}.")
                raise
        else:
            return fast
        setup = _keeping_its_kind(source.model, path, setup)


def _setup_for(source: ObservedModel, recipe: Recipe) -> Setup:
    if not isinstance(recipe, Recipe):
        raise TypeError(f"Expected a Recipe, such as Recipe(precision='bf16'), not {recipe!r}.")
    notes, split = [], {}
    if recipe.layout == "channels_last" and recipe.fusion in ("none", "compile") and source.minds_layout:
        recipe = replace(recipe, layout="native")
        notes.append("The layout stays native, since the model's own code goes wrong in channels_last.")
    plan = plan_for(source.model, recipe, source.device)
    if plan.low is not None and keeps_everything(source.model, plan.kept):
        notes.append("keep_fp32 covers every layer with weights, so the model runs in FP32.")
    if recipe.fusion == "compile" and (source.seen.stateful or source.seen.outside):
        split[""] = str(why_not_a_graph(source.seen, ""))
        notes.append(f"The model is not compiled, as {split['']}.")
    return replace(source.setup(plan, notes), split=split)


def _keeping_its_kind(model: nn.Module, path: str, setup: Setup) -> Setup:
    """The setup with every module of the class at `path` in FP32."""
    kind, plan = type(model.get_submodule(path)), setup.plan
    paths = [name for name, module in model.named_modules() if type(module) is kind]
    note = f"Kept in FP32, for want of a {plan.recipe.precision} kernel: {listing(map(place, paths))}."
    plan = replace(plan, kept=plan.kept | resolve_kept(model, paths))
    return replace(setup, plan=plan, notes=(*setup.notes, note))


def _lacks_kernel(error: Exception) -> bool:
    return any(phrase in str(error).lower() for phrase in _NO_KERNEL)


def _failing_module(model: nn.Module, error: Exception) -> str:
    """The innermost module whose code was running when `error` was raised."""
    paths = {id(module): path for path, module in model.named_modules()}
    owners = [id(frame.f_locals.get("self")) for frame, _ in traceback.walk_tb(error.__traceback__)]
    return next((paths[owner] for owner in reversed(owners) if owner in paths), "")
