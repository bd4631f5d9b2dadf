"""Apply a recipe to a copy of a model: precision and layout, then fusion, then the boundary."""

import traceback
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from bf16lab import _torch, metrics, trees
from bf16lab.messages import listing, place
from bf16lab.modes import exact
from bf16lab.recipe import Recipe
from bf16lab.transforms.borrowing import borrowed, give_back, is_borrowable
from bf16lab.transforms.boundary import INFERENCE_ONLY, Boundary, InferenceEntry, OutputForm, output_forms
from bf16lab.transforms.casting import cast_floats
from bf16lab.transforms.compiled import Compiled
from bf16lab.transforms.eager import Plan, convert, keeps_everything, plan_for, resolve_kept
from bf16lab.transforms.graph.region import Regions
from bf16lab.transforms.observe import Observation, observe, state_restored
from bf16lab.transforms.report import Optimization
from bf16lab.transforms.twin import (
    ScriptedModel,
    fp32_value,
    has_scripted,
    install,
    native_dtype,
    python_modules,
    scratch,
    twin,
)
from bf16lab.trees import Call

_NO_KERNEL = (
    "not implemented for",
    "unsupported dtype",
    "only supported for",
    "could not create a primitive",
)
#: Another layout sums in another order, which changes an FP32 result by far less than this.
_LAYOUT_TOLERANCE = 1e-3


@dataclass(frozen=True)
class Source:
    """A private FP32 copy of the user's model, in eval mode, and what one run of it showed."""

    model: nn.Module
    call: Call
    device: torch.device
    #: The dtype that the model arrived in, and the form of its outputs then.
    native: torch.dtype
    forms: dict[str, OutputForm]
    seen: Observation
    notes: tuple[str, ...]
    #: The user's parameters whose memory it shares for now, by address.
    lent: dict[int | None, Tensor] = field(default_factory=dict)

    @cached_property
    def minds_layout(self) -> bool:
        """Whether channels-last changes its FP32 result, as where it writes through a `flatten` or reads strides."""
        if not any(weight.ndim > 3 for weight in (*self.model.parameters(), *self.model.buffers())):
            return False
        wide, plan = self.widened(), plan_for(self.model, Recipe(layout="channels_last"), self.device)
        try:
            with exact(self.device):
                relaid, _ = _assemble(wide.model, plan, wide.native, wide.forms, [], {})
            return not metrics.worst_error(self.seen.output, run_example(relaid, wide)) <= _LAYOUT_TOLERANCE
        except Exception:
            return True

    def widened(self) -> "Source":
        """As if the model had arrived in FP32, so that its inputs and outputs are FP32 too."""
        call = cast_floats(self.call, self.native, torch.float32)
        return replace(self, call=call, native=torch.float32, forms=output_forms(self.seen.output))


def prepare(model: nn.Module, call: Call, *, share: bool = False, borrow: bool = False) -> Source:
    """With `share`, parameters are not copied: the caller promises that nothing will write to them.

    With `borrow`, large ones are not copied if the model leaves them alone. The caller must then `release` its result.
    """
    if borrow:
        with suppress(_torch.ForbiddenWrite):
            source = _prepare(model, call, share, borrow=True)
            if not (source.lent and source.seen.stateful):
                return source
    return _prepare(model, call, share, borrow=False)


def _prepare(model: nn.Module, call: Call, share: bool, *, borrow: bool) -> Source:
    if not isinstance(model, nn.Module):
        raise TypeError(f"Expected a torch.nn.Module, not {type(model).__name__}.")
    if isinstance(model, torch.jit.ScriptModule):
        model = ScriptedModel(model)
    device, native = trees.device_of(model, call), native_dtype(model)

    lent: dict[int | None, Tensor] = {}

    def snapshot(tensor: Tensor) -> Tensor:
        if borrow and is_borrowable(tensor) and tensor.data_ptr() not in lent:
            lent[tensor.data_ptr()] = tensor
            return borrowed(tensor)
        shared = share and isinstance(tensor, nn.Parameter)
        return fp32_value(tensor) if shared else fp32_value(tensor).clone()

    notes, lazy = [], any(map(is_lazy, [*model.parameters(), *model.buffers()]))
    borrow = borrow and native == torch.float32 and not (lazy or has_scripted(model))
    with exact(device):
        copied = twin(model, snapshot)
        # Even a module's `train` may write to its weights, as one that merges an adapter does.
        guard = _torch.NoWrites(lambda tensor: _torch.address(tensor) in lent) if lent else nullcontext()
        with guard:
            copied.eval()
        if lazy:
            args, kwargs = trees.clone(call)
            copied(*args, **kwargs)
            notes.append("Lazy modules were given random weights. Call the model once first to use your own.")
        seen = observe(copied, call, device, guard=guard)
        forms = output_forms(seen.output)
        if native != torch.float32:
            copied = twin(copied, lambda tensor: tensor.float() if tensor.dtype == native else tensor)
            seen = observe(copied, cast_floats(call, native, torch.float32), device)
            rounded = "its weights were rounded before" if native.itemsize < 4 else "precision is lost there"
            notes.append(f"The model arrived in {native}. It was converted to FP32 first; {rounded}.")
    if has_scripted(model):
        notes.append(
            "Scripted modules get plain autocast only. Pass the model from before torch.jit for more."
        )
    return Source(copied, call, device, native, forms, seen, tuple(notes), lent)


def apply_recipe(source: Source, recipe: Recipe, *, primed: bool = True) -> nn.Module:
    """The optimized model, which shares FP32 parameters with `source`. If `primed`, it has run the example."""
    if not isinstance(recipe, Recipe):
        raise TypeError(f"Expected a Recipe, such as Recipe(precision='bf16'), not {recipe!r}.")
    notes = list(source.notes)
    if recipe.layout == "channels_last" and source.minds_layout:
        recipe = replace(recipe, layout="native")
        notes.append("The layout stays native, since the model's own code goes wrong in channels_last.")
    plan = plan_for(source.model, recipe, source.device)
    if plan.low is not None and keeps_everything(source.model, plan.kept):
        notes.append("keep_fp32 covers every layer with weights, so the model runs in FP32.")
    split = {}
    if recipe.fusion == "compile" and source.seen.stateful:
        split[""] = f"{listing(map(place, source.seen.stateful))} keeps state from call to call"
        notes.append(f"The model is not compiled, as {split['']}.")
    while True:
        with exact(source.device):
            fast, regions = _assemble(source.model, plan, source.native, source.forms, notes, dict(split))
            if not primed:
                return fast
            try:
                with regions.first_call(source.seen, source.call):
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


def release(fast: nn.Module, source: Source) -> nn.Module:
    """Make `fast` independent of the user's model."""
    if source.lent:
        regions = regions_of(fast)
        give_back(fast, regions, source.lent)
        if regions.split:
            run_example(
                fast, source
            )  # Code that runs eagerly takes back the weights that it reads, unrounded.
    return fast


def _assemble(
    model: nn.Module,
    plan: Plan,
    native: torch.dtype,
    forms: dict[str, OutputForm],
    notes: list[str],
    split: dict[str, str],
) -> tuple[nn.Module, Regions]:
    report = Optimization.of(plan.recipe, plan.device, notes)
    fast = convert(scratch(model), plan)
    boundary = Boundary(plan, native, report)
    regions = Regions(plan, report, split)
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

    def rebuild(plain: nn.Module) -> tuple[Any, ...]:
        return plain, plan, native, forms, notes, dict(regions.split)

    install(fast, "optimization", report)
    install(fast, _REGIONS, regions)
    install(fast, "train", train)
    install(fast, "_apply", move)
    install(fast, "__reduce_ex__", lambda _: (_restore, rebuild(scratch(fast))))
    install(fast, "__deepcopy__", lambda _: _restore(*rebuild(twin(fast, lambda t: fp32_value(t).clone()))))
    entry: Any = fast.forward
    if plan.recipe.fusion == "compile" and not split:
        entry.inner = Compiled(fast, plan, report)
    elif plan.captured:
        regions.attach("", fast)
    return fast, regions


_REGIONS = "_bf16lab_regions"


def regions_of(fast: nn.Module) -> Regions:
    return vars(fast)[_REGIONS]  # type: ignore[no-any-return]


def report_of(fast: nn.Module) -> Optimization:
    return regions_of(fast).report


def _restore(model: nn.Module, plan: Plan, *rest: Any) -> nn.Module:
    """Rebuild a copied or saved model. Its first call repacks; the example is never stored."""
    device = next((tensor.device for tensor in model.parameters()), plan.device)
    with exact(device):
        return _assemble(model, replace(plan, device=device), *rest)[0]


def _refuse(message: str) -> NoReturn:
    raise RuntimeError(message)


def run_example(model: nn.Module, source: Source) -> Any:
    """The output for the example. The call leaves no trace in the model's state or its counts."""
    args, kwargs = trees.clone(source.call)
    with exact(source.device), state_restored(model, source.seen.stateful):
        output = model(*args, **kwargs)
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
