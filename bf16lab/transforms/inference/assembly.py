"""Put an optimized model together from a plain one: precision and layout, the entries, then fusion."""

from dataclasses import replace
from multiprocessing.context import get_spawning_popen
from typing import Any

import torch
from torch import nn

from bf16lab.core.locks import ForkSafeLock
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
from bf16lab.transforms.modules.inspection import own_tensors, python_modules
from bf16lab.transforms.modules.installing import install
from bf16lab.transforms.modules.observe import Observation
from bf16lab.transforms.report import Optimization

_REGIONS = "_bf16lab_regions"


def assemble(model: nn.Module, setup: Setup, seen: Observation | None = None) -> nn.Module:
    """An optimized copy of a plain model. It has not run yet. `seen` is a run of the model, if there was one."""
    plan, report = setup.plan, Optimization.of(setup.plan.recipe, setup.plan.device, setup.notes)
    with torch.inference_mode(False):
        fast = convert(model, plan, setup.native)
    calls = InferenceCalls(fast, setup, report)
    if seen is not None:
        calls.state += seen.shared_state
    as_it_was = plan.recipe.fusion == "none" and plan.low is None and not plan.channels_last
    for module in [fast] if as_it_was and setup.native == torch.float32 else python_modules(fast).values():
        entry = InferenceEntry(module, calls, setup.forms if module is fast else {})
        if plan.recipe.fusion == "graph":
            entry.inner = counting_flops(module, entry.inner, report)
        install(module, "forward", entry)
    if note := machine_note(plan):
        report.note(note)
    regions = Regions(calls, dict(setup.split))
    if not hasattr(fast, "optimization"):  # The model's own attribute of that name comes first.
        install(fast, "optimization", report)
    install(fast, _REGIONS, regions)
    _refuse_changes_of_mode(fast, setup)
    _copy_and_save_as_plain(fast, setup)
    if plan.recipe.fusion == "compile" and not setup.split:
        _entry_of(fast).inner = Compiled(fast, calls, _entry_of(fast).inner)
    elif plan.captured:
        regions.attach("", fast)
    return fast


def _refuse_changes_of_mode(fast: nn.Module, setup: Setup) -> None:
    def train(mode: bool = True) -> nn.Module:
        if mode:
            raise RuntimeError(INFERENCE_ONLY)
        type(fast).train(fast, False)
        return fast

    def move(function: Any, recurse: bool = True) -> nn.Module:
        probe = torch.empty(0, dtype=setup.native, device=setup.plan.device)
        if (function(probe).dtype, function(probe).device) != (probe.dtype, probe.device):
            raise RuntimeError(
                "An optimized model cannot change device or dtype. Convert the original, then optimize it."
            )
        if probe.is_cpu and function(probe).is_shared():
            for module in fast.modules():
                for tensor in own_tensors(module).values():
                    tensor.share_memory_()
        return fast

    install(fast, "train", train)
    install(fast, "_apply", move)


def _copy_and_save_as_plain(fast: nn.Module, setup: Setup) -> None:
    sent, entry, regions = [], _entry_of(fast), regions_of(fast)

    def parts(for_pickling: bool) -> tuple[nn.Module, dict[str, Any]]:
        plain, notes = copy_module_tree(fast, for_pickling=for_pickling), tuple(regions.report.notes)
        if get_spawning_popen() is not None:
            sent.append(plain)  # A new process fetches the tensors after this returns.
        now = replace(
            setup,
            plan=regions.plan,
            notes=notes,
            split=dict(regions.split),
            in_doubt=isinstance(entry.check, LateCheck) and not entry.check.coverage.complete,
        )
        return plain, now.record()

    install(fast, "__reduce_ex__", lambda _: (restore_optimized, parts(True)))
    install(fast, "__deepcopy__", lambda _: restore_optimized(*parts(False)))


def restore_optimized(model: nn.Module, record: dict[str, Any]) -> nn.Module:
    """Rebuild a copied or saved model from its plain form and `Setup.record`. Its first call repacks."""
    setup = Setup.from_record(record)
    device = next((tensor.device for tensor in model.parameters()), setup.plan.device)
    fast = assemble(model, replace(setup, plan=replace(setup.plan, device=device)))
    if setup.plan.budget is not None:
        hold_to_budget(fast, setup.plan.budget, Coverage(complete=not setup.in_doubt))
    return fast


# Saved models name this function and nothing else of the package, so its public path must never change.
restore_optimized.__module__ = "bf16lab"


def hold_to_budget(fast: nn.Module, budget: float, coverage: Coverage) -> None:
    """From now on, `fast` turns to FP32 if a call that `coverage` lacks, or a new graph, errs by more."""
    regions = regions_of(fast)
    regions.calls.follow(replace(regions.plan, budget=budget))
    lock = ForkSafeLock()
    # A graph is checked when it is built. The root's eager code and a part that is called by itself are not.
    if regions.split or not coverage.complete:
        _entry_of(fast).check = LateCheck(
            _entry_of(fast), coverage, regions, lock, follows_weights=bool(regions.split)
        )
    for module in python_modules(fast).values():
        if module is not fast and isinstance(entry := module.forward, InferenceEntry):
            entry.check = LateCheck(entry, Coverage(), regions, lock)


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
