"""The measurements of one workload. It lives in the worker, and keeps prepared variants between requests."""

import gc
import math
import statistics
import time
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

import psutil
import torch
from torch import nn

from bf16lab import metrics, trees
from bf16lab.hardware import Machine, probe_hardware
from bf16lab.measure import memory
from bf16lab.measure.layers import layer_errors
from bf16lab.measure.profile import profile
from bf16lab.measure.timing import time_pair
from bf16lab.modes import exact, synchronize
from bf16lab.recipe import Recipe
from bf16lab.transforms.build import apply_recipe, prepare, report_of
from bf16lab.transforms.casting import cast_floats
from bf16lab.transforms.twin import twin
from bf16lab.workloads import Batch, Workload

MAX_VARIANTS = 12
#: The share of the machine's memory that prepared variants may hold.
MEMORY_SHARE = 0.3


@dataclass
class _Variant:
    model: nn.Module
    setup_s: float
    held_bytes: int


@cache
def _import_compiler() -> None:
    """Paid once in a process, and so left out of any one recipe's set-up time."""
    torch.export.export(nn.Identity(), (torch.zeros(1),))


class Bench:
    def __init__(self, workload: Workload, device: str | torch.device | None, *, owned: bool) -> None:
        """An `owned` workload is this process's private copy, so its weights need no further one."""
        #: Called often. It raises once the user has cancelled.
        self.check: Callable[[], None] = lambda: None
        self.workload, self.batches = workload, workload.all_batches
        model = workload.model
        if device is not None:
            model = twin(model, lambda tensor: tensor.detach().to(device))
            self.batches = trees.map_tensors(lambda tensor: tensor.to(device), self.batches)
        start = time.perf_counter()
        self.source = prepare(model, (self.batches[0].args, self.batches[0].kwargs), share=owned)
        self.prepare_s = time.perf_counter() - start
        self.batches = cast_floats(self.batches, self.source.native, torch.float32)
        self.source = self.source.widened()
        self.variants: OrderedDict[Recipe, _Variant] = OrderedDict()
        self.reference = self._output(self.variant(Recipe()).model, self.batches[0])
        again = self._output(self.variant(Recipe()).model, self.batches[0], seed=1)
        self.noise = self._error(again)[0]

    def variant(self, recipe: Recipe) -> _Variant:
        if recipe not in self.variants:
            self._make_room()
            if recipe.fusion != "none":
                _import_compiler()
            start = time.perf_counter()
            model = apply_recipe(self.source, recipe)
            seconds = self.prepare_s + time.perf_counter() - start
            self.variants[recipe] = _Variant(model, seconds, memory.held_bytes(model))
        self.variants.move_to_end(recipe)
        return self.variants[recipe]

    def _make_room(self) -> None:
        """Drop the variants used longest ago. All share the FP32 weights, which the baseline holds."""
        shared = self.variants[Recipe()].held_bytes if self.variants else 0
        others = [recipe for recipe in self.variants if recipe != Recipe()][:-1]
        while others:
            held = sum(max(variant.held_bytes - shared, 0) for variant in self.variants.values())
            machine = psutil.virtual_memory()
            room = min(MEMORY_SHARE * machine.total - held, machine.available - 2 * shared)
            if len(self.variants) < MAX_VARIANTS and room > shared:
                break
            del self.variants[others.pop(0)]
            gc.collect()

    def _output(self, model: nn.Module, batch: Batch, seed: int = 0) -> Any:
        self.check()
        args, kwargs = trees.clone((batch.args, batch.kwargs))
        with exact(self.source.device, seed):
            return model(*args, **kwargs)

    def _error(self, output: Any) -> tuple[float, list[str]]:
        try:
            return metrics.worst_error(self.reference, output, self.batches[0].kwargs), []
        except metrics.MismatchError as mismatch:
            return math.inf, [f"Mismatch: {mismatch}"]

    def _caller(self, model: nn.Module) -> Callable[[], float]:
        """A function that runs the example once and returns the milliseconds it took."""
        source = self.source
        kept = trees.clone(source.call)

        def clock() -> float:
            self.check()
            args, kwargs = trees.clone(kept) if source.seen.writes_inputs else kept
            synchronize(source.device)
            start = time.perf_counter()
            model(*args, **kwargs)
            synchronize(source.device)
            return (time.perf_counter() - start) * 1e3

        return clock

    # The requests. Each returns plain data.

    def machine(self) -> Machine:
        return probe_hardware()

    def describe(self) -> dict[str, Any]:
        notes = [*self.workload.notes, *self.source.notes]
        if any(module.training for module in self.workload.model.modules()):
            notes.append("The model was in training mode. A copy of it was measured in eval mode.")
        if self.noise:
            notes.append(
                f"Two FP32 runs differ by {self.noise:.2g}, as the model draws random numbers or keeps state. "
                "An error of that size is not due to the recipe."
            )
        return {"device": str(self.source.device), "noise": self.noise, "notes": notes}

    def speed(self, recipe: Recipe, baseline: Recipe, time_limit: float | None) -> dict[str, Any]:
        """Set-up time and error and, given a time limit, the paired timing."""
        against = self.variant(baseline).model
        variant = self.variant(recipe)
        report = report_of(variant.model)
        output = self._output(variant.model, self.batches[0])
        error, notes = self._error(output)
        result: dict[str, Any] = {"setup_s": variant.setup_s, "error": error}
        if not notes:
            result["outputs"] = metrics.describe_outputs(self.reference, output, self.batches[0].kwargs)
        report.fallbacks.clear()
        if time_limit is not None:
            with exact(self.source.device):
                samples = time_pair(self._caller(against), self._caller(variant.model), time_limit)
            result["baseline_ms"], result["samples_ms"] = ([round(ms, 5) for ms in side] for side in samples)
            if len(samples[0]) < 6:
                notes.append(f"Only {len(samples[0])} timed rounds; the interval is their range.")
        notes += [note for note in report.notes if note not in self.source.notes]
        notes += [
            f"Not run as a graph, as {why}." for why in report.fallbacks if not any(why in n for n in notes)
        ]
        unfused = [why for _, why in report.left if "oneDNN" in why]
        notes += [f"Convs and linears are not fused, as {why}." for why in dict.fromkeys(unfused)]
        return result | {
            "notes": notes,
            "passes": list(map(list, report.passes)),
            "left": list(map(list, report.left)),
        }

    def task_metric(self, recipe: Recipe) -> dict[str, Any]:
        score, labelled = self.workload.metric, [batch for batch in self.batches if batch.target is not None]
        if score is None or not labelled:
            return {}
        model = self.variant(recipe).model
        values = [float(score(self._output(model, batch), batch.target)) for batch in labelled]
        return {"task_metric": statistics.fmean(values)}

    def ops(self, recipe: Recipe) -> dict[str, Any]:
        variant = self.variant(recipe)
        call = self._caller(variant.model)
        with exact(self.source.device):
            start = time.perf_counter()
            peak = variant.held_bytes + memory.transient_bytes(call)
            repeats = max(1, min(15, int(0.6 / (time.perf_counter() - start))))
            return {"peak_mb": peak / 2**20, **profile(variant.model, call, repeats)}

    def errors(self, recipe: Recipe) -> dict[str, Any]:
        if self.noise:
            return {"notes": ["No per-layer error, since FP32 differs from itself."]}
        rows = layer_errors(self.variant(recipe).model, self.source, self.check)
        hidden = ["Compiled code has no layers to measure, so `errors` has the whole model only."]
        return {"errors": rows, "notes": hidden if recipe.fusion == "compile" else []}
