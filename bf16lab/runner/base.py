"""What measuring inference and training have in common: the loaded workload, and its prepared variants."""

import gc
import time
from collections import OrderedDict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import psutil
import torch
from torch import nn

from bf16lab.core import trees
from bf16lab.core.messages import counted
from bf16lab.core.recipe import Recipe
from bf16lab.hardware import Machine, probe_hardware
from bf16lab.hardware.limits import free_bytes
from bf16lab.measure.fit import require_fit
from bf16lab.measure.timing import LEAST_ROUNDS, Clock, time_pair
from bf16lab.runner.scoring import Scores
from bf16lab.transforms.inference.source import prepare
from bf16lab.transforms.modules.casting import cast_floats
from bf16lab.transforms.modules.copying import copy_module_tree
from bf16lab.workloads import Workload

#: The CPUs of each instance.
Placement = Sequence[Sequence[int]]

MAX_VARIANTS = 12
#: The share of the machine's memory that prepared variants may hold.
MEMORY_SHARE = 0.3


@dataclass
class Variant:
    model: nn.Module
    setup_s: float
    held_bytes: int


class BaseBench:
    """It lives in the worker. Each public method is a request, and returns plain data."""

    #: Whether all variants use the baseline's FP32 weights.
    shares_weights: bool
    #: The error of one FP32 run against another.
    noise: float

    def __init__(
        self, workload: Workload, device: str | torch.device | None, placement: Placement = (), *, owned: bool
    ) -> None:
        """An `owned` workload is this process's private copy, so its weights need no further one."""
        self.placement = placement
        #: Called often. It raises once the user has cancelled.
        self.check: Callable[[], None] = lambda: None
        self.workload = workload
        self.batches = [workload.all_batches[0], *(batch for batch in workload.batches if batch.samples)]
        model = workload.model
        if device is not None:
            model = copy_module_tree(model, lambda tensor: tensor.detach().to(device))
            self.batches = trees.map_tensors(lambda tensor: tensor.to(device), self.batches)
        place = trees.device_of(model, self.batches[0])
        if placement and place.type != "cpu":
            raise ValueError(f"instances= divides a CPU's cores, and the model is on {place}.")
        example_only = replace(workload, batches=(), train_batches=())
        require_fit(example_only, model, place, training=not self.shares_weights, copies=len(placement) or 1)
        start = time.perf_counter()
        self.source = prepare(model, (self.batches[0].args, self.batches[0].kwargs))
        self.prepare_s = time.perf_counter() - start
        self.batches = cast_floats(self.batches, self.source.native, torch.float32)
        self.native, self.source = self.source.native, self.source.widened()
        self.variants: OrderedDict[Recipe, Any] = OrderedDict()

    def _build(self, recipe: Recipe) -> Variant:
        raise NotImplementedError

    def variant(self, recipe: Recipe) -> Any:
        if recipe not in self.variants:
            self._make_room()
            self.variants[recipe] = self._build(recipe)
        self.variants.move_to_end(recipe)
        return self.variants[recipe]

    def _make_room(self) -> None:
        """Drop the variants used longest ago."""
        size = self.variants[Recipe()].held_bytes if Recipe() in self.variants else 0
        shared = size if self.shares_weights else 0
        others = [recipe for recipe in self.variants if recipe != Recipe()][:-1]
        while others:
            held = sum(max(variant.held_bytes - shared, 0) for variant in self.variants.values())
            room = min(
                MEMORY_SHARE * psutil.virtual_memory().total - held, free_bytes(self.source.device) - 2 * size
            )
            if len(self.variants) < MAX_VARIANTS and room > size:
                break
            del self.variants[others.pop(0)]
            gc.collect()

    def _scored(self, reference: Any, output: Any) -> dict[str, Any]:
        """A trial's `error`, `outputs` and `notes`, on the example alone."""
        scores = Scores(None)
        scores.add(self.batches[0], reference, output)
        return scores.fields()

    def _time(self, result: dict[str, Any], baseline: Clock, recipe: Clock, time_limit: float) -> None:
        self._record(result, time_pair(baseline, recipe, time_limit))

    def _record(self, result: dict[str, Any], samples: tuple[list[float], list[float]]) -> None:
        result["baseline_ms"], result["samples_ms"] = ([round(ms, 5) for ms in side] for side in samples)
        if (rounds := len(samples[0])) < LEAST_ROUNDS:
            outcome = "the interval is a range" if rounds > 1 else "there is no interval"
            result["notes"].append(f"Only {counted(rounds, 'timed round')}, so {outcome}.")

    def _notes(self) -> list[str]:
        raise NotImplementedError

    def machine(self) -> Machine:
        return probe_hardware()

    def describe(self) -> dict[str, Any]:
        notes = [*self.workload.notes, *self.source.notes, *self._notes()]
        if self.noise:
            notes.append(
                f"Two FP32 runs differ by {self.noise:.2g}, as the model draws random numbers or keeps state. "
                "An error of that size is not due to the recipe."
            )
        return {"device": str(self.source.device), "noise": self.noise, "notes": notes}
