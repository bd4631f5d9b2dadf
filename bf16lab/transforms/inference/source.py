"""The FP32 copy of a user's model from which every optimized one is made."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from bf16lab import metrics
from bf16lab.core import trees
from bf16lab.core.modes import true_fp32
from bf16lab.core.recipe import Recipe
from bf16lab.core.trees import Call
from bf16lab.transforms.eager.plan import Plan, plan_for
from bf16lab.transforms.inference.assembly import assemble, is_optimized, report_of
from bf16lab.transforms.inference.setup import Setup
from bf16lab.transforms.modules.boundary import OutputForm, output_forms
from bf16lab.transforms.modules.casting import cast_floats
from bf16lab.transforms.modules.copying import copy_module_tree
from bf16lab.transforms.modules.inspection import ScriptedModel, has_scripted, native_dtype
from bf16lab.transforms.modules.observe import Observation, leaving_no_trace, observe
from bf16lab.transforms.modules.randomness import PrivateRandomness
from bf16lab.transforms.modules.sharing import lazy_copy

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

    def setup(self, plan: Plan, notes: Sequence[str] = ()) -> Setup:
        """How to make an optimized model of it by this plan."""
        seen, all_notes = self.seen, (*self.notes, *notes)
        paths = dict(self.model.named_modules())
        stateful = tuple(
            dict.fromkeys(label for label, shared in seen.stateful if not shared and label in paths)
        )
        return Setup(
            plan, self.native, self.forms, all_notes, {}, seen.has_effects, stateful, seen.needs_grad
        )

    @cached_property
    def minds_layout(self) -> bool:
        """Whether channels-last changes its FP32 result, as where it writes through a `flatten` or reads strides."""
        if not any(weight.ndim > 3 for weight in (*self.model.parameters(), *self.model.buffers())):
            return False
        wide, plan = self.widened(), plan_for(self.model, Recipe(layout="channels_last"), self.device)
        try:
            relaid = assemble(wide.model, wide.setup(plan))
            return not metrics.worst_error(self.seen.output, run_example(relaid, wide)) <= _LAYOUT_TOLERANCE
        except Exception:
            return True

    def widened(self) -> "ObservedModel":
        """As if the model had arrived in FP32, so that its inputs and outputs are FP32 too."""
        call = cast_floats(self.call, self.native, torch.float32)
        forms = output_forms(self.seen.output)
        return replace(self, call=call, native=torch.float32, forms=forms, exact=self.model)


def copy_for_inference(model: nn.Module) -> nn.Module:
    """A copy of `model` in eval mode. The weights are shared until either side writes to them."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"Expected a torch.nn.Module, not {type(model).__name__}.")
    copied = copy_module_tree(ScriptedModel(model) if isinstance(model, torch.jit.ScriptModule) else model)
    with true_fp32(
        trees.device_of(copied, ())
    ):  # A module's `train` may compute, as one that merges an adapter does.
        copied.eval()
    return copied


def prepare(model: nn.Module, call: Call) -> ObservedModel:
    """Copy `model`, and observe the copy on `call`."""
    return observe_example(copy_for_inference(model), call)


def observe_example(model: nn.Module, call: Call) -> ObservedModel:
    """Run a private copy of the user's model on the example, as it arrived and in FP32."""
    device, native, notes = trees.device_of(model, call), native_dtype(model), []
    copied = exact = model

    def in_fp32(tensor: Tensor) -> Tensor:
        return tensor.detach().float() if tensor.dtype == native else lazy_copy(tensor)

    with true_fp32(device):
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


def run_example(model: nn.Module, source: ObservedModel) -> Any:
    """The output for the example. The call leaves no trace in the model's state or its counts."""
    args, kwargs = trees.clone(source.call)
    seen = source.seen
    with true_fp32(source.device), torch.set_grad_enabled(seen.needs_grad), leaving_no_trace(model, seen):
        output = model(*args, **kwargs)
        output = trees.clone(output) if seen.stateful else output  # It may be the state that is put back.
    if is_optimized(model):
        report = report_of(model)
        report.graph_calls = report.flops = report.fused_flops = 0
        report.fallbacks.clear()
    return output
