"""Apply a recipe to a copy of a model: precision and layout, then fusion, then the boundary."""

import traceback
from dataclasses import dataclass, replace
from functools import cached_property
from multiprocessing.context import get_spawning_popen
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from bf16lab import metrics
from bf16lab.core import trees
from bf16lab.core.messages import listing, place
from bf16lab.core.modes import true_fp32
from bf16lab.core.recipe import Recipe
from bf16lab.core.trees import Call
from bf16lab.transforms.eager.conversion import Plan, convert, keeps_everything, plan_for, resolve_kept
from bf16lab.transforms.graph.region import Regions
from bf16lab.transforms.inference.checking import LateCheck
from bf16lab.transforms.inference.compiled import Compiled
from bf16lab.transforms.inference.entry import (
    INFERENCE_ONLY,
    Boundary,
    Habits,
    InferenceEntry,
    OutputForm,
    output_forms,
)
from bf16lab.transforms.modules.casting import cast_floats
from bf16lab.transforms.modules.copying import copy_module_tree
from bf16lab.transforms.modules.coverage import Coverage
from bf16lab.transforms.modules.inspection import ScriptedModel, has_scripted, native_dtype, python_modules
from bf16lab.transforms.modules.installing import install
from bf16lab.transforms.modules.observe import Observation, leaving_no_trace, observe, why_not_a_graph
from bf16lab.transforms.modules.randomness import PrivateRandomness
from bf16lab.transforms.modules.sharing import lazy_copy
from bf16lab.transforms.report import Optimization

_NO_KERNEL = (
    "not implemented for",
    "unsupported dtype",
    "only supported for",
    "could not create a primitive",
)
#: Another layout sums in another order, which changes an FP32 result by far less than this.
_LAYOUT_TOLERANCE = 1e-3


@dataclass(frozen=True)
class ObservedModel:
    """A private FP32 copy of the user's model, in eval mode, and what one run of it showed."""

    model: nn.Module
    call: Call
    device: torch.device
    #: The dtype that the model arrived in, and the form of its outputs then.
    native: torch.dtype
    forms: dict[str, OutputForm]
    seen: Observation
    notes: tuple[str, ...]
    #: The copy whose weights an optimized model takes. It is `model`, unless FP32 would round them.
    exact: nn.Module

    @property
    def habits(self) -> Habits:
        return Habits(self.seen.has_effects or self.seen.scatters, self.seen.needs_grad)

    @cached_property
    def minds_layout(self) -> bool:
        """Whether channels-last changes its FP32 result, as where it writes through a `flatten` or reads strides."""
        if not any(weight.ndim > 3 for weight in (*self.model.parameters(), *self.model.buffers())):
            return False
        wide, plan = self.widened(), plan_for(self.model, Recipe(layout="channels_last"), self.device)
        try:
            relaid = _assemble(wide.model, plan, wide.native, wide.forms, [], {}, self.habits)
            return not metrics.worst_error(self.seen.output, run_example(relaid, wide)) <= _LAYOUT_TOLERANCE
        except Exception:
            return True

    def widened(self) -> "ObservedModel":
        """As if the model had arrived in FP32, so that its inputs and outputs are FP32 too."""
        call = cast_floats(self.call, self.native, torch.float32)
        forms = output_forms(self.seen.output)
        return replace(self, call=call, native=torch.float32, forms=forms, exact=self.model)


def prepare(model: nn.Module, call: Call) -> ObservedModel:
    """Copy `model`, and run the copy once. The weights are shared until either side writes to them."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"Expected a torch.nn.Module, not {type(model).__name__}.")
    if isinstance(model, torch.jit.ScriptModule):
        model = ScriptedModel(model)
    device, native, notes = trees.device_of(model, call), native_dtype(model), []

    def in_fp32(tensor: Tensor) -> Tensor:
        return tensor.detach().float() if tensor.dtype == native else lazy_copy(tensor)

    with true_fp32(device):
        copied = exact = copy_module_tree(model)
        copied.eval()
        if any(map(is_lazy, [*model.parameters(), *model.buffers()])):
            args, kwargs = trees.clone(call)
            with PrivateRandomness():
                copied(*args, **kwargs)
            notes.append("Lazy modules were given random weights. Call the model once first to use your own.")
        seen = observe(copied, call, device)
        forms = output_forms(seen.output)
        if native != torch.float32:
            copied = copy_module_tree(copied, in_fp32)
            exact = exact if native == torch.float64 else copied
            seen = observe(copied, cast_floats(call, native, torch.float32), device)
            rounded = "its weights were rounded before" if native.itemsize < 4 else "precision is lost there"
            notes.append(f"The model arrived in {native}. It was converted to FP32 first; {rounded}.")
    if has_scripted(model):
        notes.append(
            "Scripted modules get plain autocast only. Pass the model from before torch.jit for more."
        )
    return ObservedModel(copied, call, device, native, forms, seen, tuple(notes), exact)


def apply_recipe(source: ObservedModel, recipe: Recipe, *, primed: bool = True) -> nn.Module:
    """The optimized model, which shares FP32 parameters with `source`. If `primed`, it has run the example."""
    if not isinstance(recipe, Recipe):
        raise TypeError(f"Expected a Recipe, such as Recipe(precision='bf16'), not {recipe!r}.")
    notes = list(source.notes)
    if recipe.layout == "channels_last" and recipe.fusion in ("none", "compile") and source.minds_layout:
        recipe = replace(recipe, layout="native")
        notes.append("The layout stays native, since the model's own code goes wrong in channels_last.")
    plan = plan_for(source.model, recipe, source.device)
    if plan.low is not None and keeps_everything(source.model, plan.kept):
        notes.append("keep_fp32 covers every layer with weights, so the model runs in FP32.")
    split = {}
    if recipe.fusion == "compile" and (source.seen.stateful or source.seen.outside):
        split[""] = str(why_not_a_graph(source.seen, ""))
        notes.append(f"The model is not compiled, as {split['']}.")
    while True:
        fast = _assemble(source.exact, plan, source.native, source.forms, notes, dict(split), source.habits)
        if not primed:
            return fast
        if recipe.fusion == "compile" and not split:
            vars(fast)["forward"].inner.code = source.seen.code
        try:
            with regions_of(fast).first_call(source.seen, source.call):
                run_example(fast, source)
        except Exception as error:
            path = _failing_module(fast, error)
            if plan.low is None or path in plan.kept or not _lacks_kernel(error):
                if recipe.fusion == "compile" and plan.low is not None and not path:
                    # Compiled code hides which module raised. If the fault is the model's, this names it.
                    apply_recipe(source, replace(recipe, fusion="none"))
                error.add_note(f"Raised in {place(path)}, under {recipe!r}.")
                raise
        else:
            return fast
        kind = type(source.model.get_submodule(path))
        paths = [name for name, module in source.model.named_modules() if type(module) is kind]
        plan = replace(plan, kept=plan.kept | resolve_kept(source.model, paths))
        notes.append(f"Kept in FP32, for want of a {recipe.precision} kernel: {listing(map(place, paths))}.")


def hold_to_budget(fast: nn.Module, budget: float, coverage: Coverage) -> None:
    """From now on, `fast` turns to FP32 if a call that `coverage` lacks, or a new graph, errs by more."""
    regions = regions_of(fast)
    regions.boundary.plan = replace(regions.plan, budget=budget)
    if not coverage.complete:
        vars(fast)["forward"].check = LateCheck(fast, coverage, regions.turn_to_fp32)


def _assemble(
    model: nn.Module,
    plan: Plan,
    native: torch.dtype,
    forms: dict[str, OutputForm],
    notes: list[str],
    split: dict[str, str],
    habits: Habits,
) -> nn.Module:
    report = Optimization.of(plan.recipe, plan.device, notes)
    with torch.inference_mode(False):
        fast = convert(model, plan, native)
    boundary = Boundary(plan, native, report, habits)
    regions = Regions(boundary, split)
    untouched = plan.recipe.fusion == "none" and plan.low is None and not plan.channels_last
    for module in [fast] if untouched and native == torch.float32 else python_modules(fast).values():
        install(module, "forward", InferenceEntry(module, boundary, forms if module is fast else {}))

    def train(mode: bool = True) -> nn.Module:
        return _refuse(INFERENCE_ONLY) if mode else fast

    def move(function: Any, recurse: bool = True) -> nn.Module:
        probe = torch.empty(0, dtype=native, device=plan.device)
        if (function(probe).dtype, function(probe).device) != (probe.dtype, probe.device):
            _refuse(
                "An optimized model cannot change device or dtype. Convert the original, then optimize it."
            )
        return fast

    sent = []

    def saved() -> tuple[Any, ...]:
        plain, in_doubt = copy_module_tree(fast), entry.check is not None
        if get_spawning_popen() is not None:
            sent.append(plain)  # A new process fetches the tensors after this returns.
        return plain, boundary.plan, native, forms, report.notes, dict(regions.split), habits, in_doubt

    install(fast, "optimization", report)
    install(fast, _REGIONS, regions)
    install(fast, "train", train)
    install(fast, "_apply", move)
    install(fast, "__reduce_ex__", lambda _: (_restore, saved()))
    install(fast, "__deepcopy__", lambda _: _restore(*saved()))
    entry: Any = fast.forward
    if plan.recipe.fusion == "compile" and not split:
        entry.inner = Compiled(fast, plan, report)
    elif plan.captured:
        regions.attach("", fast)
    return fast


_REGIONS = "_bf16lab_regions"


def regions_of(fast: nn.Module) -> Regions:
    return vars(fast)[_REGIONS]  # type: ignore[no-any-return]


def report_of(fast: nn.Module) -> Optimization:
    return regions_of(fast).report


def _restore(
    model: nn.Module,
    plan: Plan,
    native: torch.dtype,
    forms: dict[str, OutputForm],
    notes: list[str],
    split: dict[str, str],
    habits: Habits | None = None,
    in_doubt: bool = False,
) -> nn.Module:
    """Rebuild a copied or saved model. Its first call repacks; the example is never stored."""
    device = next((tensor.device for tensor in model.parameters()), plan.device)
    fast = _assemble(model, replace(plan, device=device), native, forms, notes, split, habits or Habits())
    if in_doubt and plan.budget is not None:
        hold_to_budget(fast, plan.budget, Coverage())
    return fast


def _refuse(message: str) -> NoReturn:
    raise RuntimeError(message)


def run_example(model: nn.Module, source: ObservedModel) -> Any:
    """The output for the example. The call leaves no trace in the model's state or its counts."""
    args, kwargs = trees.clone(source.call)
    seen = source.seen
    with true_fp32(source.device), torch.set_grad_enabled(seen.needs_grad), leaving_no_trace(model, seen):
        output = model(*args, **kwargs)
        output = trees.clone(output) if seen.stateful else output  # It may be the state that is put back.
    if _REGIONS in vars(model):
        report_of(model).graph_calls = 0
        report_of(model).fallbacks.clear()
    return output


def _lacks_kernel(error: Exception) -> bool:
    return any(phrase in str(error).lower() for phrase in _NO_KERNEL)


def _failing_module(model: nn.Module, error: Exception) -> str:
    """The innermost module whose code was running when `error` was raised."""
    paths = {id(module): path for path, module in model.named_modules()}
    owners = [id(frame.f_locals.get("self")) for frame, _ in traceback.walk_tb(error.__traceback__)]
    return next((paths[owner] for owner in reversed(owners) if owner in paths), "")
