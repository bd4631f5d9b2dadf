"""Put an optimized model together from a plain one: precision and layout, the entries, then fusion."""

from collections.abc import Sequence
from dataclasses import replace
from multiprocessing.context import get_spawning_popen
from typing import Any

import torch
from torch import nn

from bf16lab.transforms.eager.conversion import convert
from bf16lab.transforms.graph.backends.generated.choice import machine_note
from bf16lab.transforms.inference.checking import LateCheck
from bf16lab.transforms.inference.compiled import Compiled
from bf16lab.transforms.inference.eager_flops import counting_flops
from bf16lab.transforms.inference.entry import INFERENCE_ONLY, InferenceCalls, InferenceEntry
from bf16lab.transforms.inference.region import Regions
from bf16lab.transforms.inference.setup import Setup
from bf16lab.transforms.modules.copying import copy_module_tree
from bf16lab.transforms.modules.coverage import Coverage
from bf16lab.transforms.modules.inspection import python_modules
from bf16lab.transforms.modules.installing import install
from bf16lab.transforms.modules.reach import Code
from bf16lab.transforms.report import Optimization

_REGIONS = "_bf16lab_regions"


def assemble(model: nn.Module, setup: Setup, code: Sequence[Code] = ()) -> nn.Module:
    """An optimized copy of a plain model. It has not run yet. `code` is what the model runs, if known."""
    plan, report = setup.plan, Optimization.of(setup.plan.recipe, setup.plan.device, setup.notes)
    with torch.inference_mode(False):
        fast = convert(model, plan, setup.native)
    calls = InferenceCalls(setup, report)
    as_it_was = plan.recipe.fusion == "none" and plan.low is None and not plan.channels_last
    for module in [fast] if as_it_was and setup.native == torch.float32 else python_modules(fast).values():
        entry = InferenceEntry(module, calls, setup.forms if module is fast else {})
        if plan.recipe.fusion == "graph":
            entry.inner = counting_flops(module, entry.inner, report)
        install(module, "forward", entry)
    if note := machine_note(plan):
        report.note(note)
    regions = Regions(calls, dict(setup.split))
    install(fast, "optimization", report)
    install(fast, _REGIONS, regions)
    _refuse_changes_of_mode(fast, setup)
    _copy_and_save_as_plain(fast, setup)
    if plan.recipe.fusion == "compile" and not setup.split:
        _entry_of(fast).inner = Compiled(fast, plan, report, code)
    elif plan.captured:
        regions.attach("", fast)
    return fast


def _refuse_changes_of_mode(fast: nn.Module, setup: Setup) -> None:
    def train(mode: bool = True) -> nn.Module:
        if mode:
            raise RuntimeError(INFERENCE_ONLY)
        return fast

    def move(function: Any, recurse: bool = True) -> nn.Module:
        probe = torch.empty(0, dtype=setup.native, device=setup.plan.device)
        if (function(probe).dtype, function(probe).device) != (probe.dtype, probe.device):
            raise RuntimeError(
                "An optimized model cannot change device or dtype. Convert the original, then optimize it."
            )
        return fast

    install(fast, "train", train)
    install(fast, "_apply", move)


def _copy_and_save_as_plain(fast: nn.Module, setup: Setup) -> None:
    sent, entry, regions = [], _entry_of(fast), regions_of(fast)

    def parts() -> tuple[nn.Module, dict[str, Any]]:
        plain, notes = copy_module_tree(fast), tuple(regions.report.notes)
        if get_spawning_popen() is not None:
            sent.append(plain)  # A new process fetches the tensors after this returns.
        now = replace(
            setup, plan=regions.plan, notes=notes, split=dict(regions.split), in_doubt=bool(entry.check)
        )
        return plain, now.record()

    install(fast, "__reduce_ex__", lambda _: (restore_optimized, parts()))
    install(fast, "__deepcopy__", lambda _: restore_optimized(*parts()))


def restore_optimized(model: nn.Module, record: dict[str, Any]) -> nn.Module:
    """Rebuild a copied or saved model from its plain form and `Setup.record`. Its first call repacks."""
    setup = Setup.from_record(record)
    device = next((tensor.device for tensor in model.parameters()), setup.plan.device)
    fast = assemble(model, replace(setup, plan=replace(setup.plan, device=device)))
    if setup.in_doubt and setup.plan.budget is not None:
        hold_to_budget(fast, setup.plan.budget, Coverage())
    return fast


# Saved models name this function and nothing else of the package, so its public path must never change.
restore_optimized.__module__ = "bf16lab"


def hold_to_budget(fast: nn.Module, budget: float, coverage: Coverage) -> None:
    """From now on, `fast` turns to FP32 if a call that `coverage` lacks, or a new graph, errs by more."""
    regions = regions_of(fast)
    regions.calls.follow(replace(regions.plan, budget=budget))
    if not coverage.complete:
        _entry_of(fast).check = LateCheck(fast, coverage, regions.turn_to_fp32)


def _entry_of(fast: nn.Module) -> InferenceEntry:
    return vars(fast)["forward"]  # type: ignore[no-any-return]


def is_optimized(model: nn.Module) -> bool:
    """Whether this is what `assemble` returned."""
    return _REGIONS in vars(model)


def regions_of(fast: nn.Module) -> Regions:
    """The parts of an optimized model that run as graphs."""
    return vars(fast)[_REGIONS]  # type: ignore[no-any-return]


def report_of(fast: nn.Module) -> Optimization:
    """An optimized model's `optimization`, with its type."""
    return regions_of(fast).report
