"""What every task measures, and the loaded workload that it measures it on."""

import math
import statistics
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch

from bf16lab.core import trees
from bf16lab.core.messages import counted
from bf16lab.core.recipe import Recipe
from bf16lab.measure.fit import require_fit
from bf16lab.measure.timing import LEAST_ROUNDS, Clock
from bf16lab.tasks.scoring import Scores
from bf16lab.transforms.inference.source import prepare
from bf16lab.transforms.modules.casting import cast_floats
from bf16lab.transforms.modules.copying import copy_module_tree
from bf16lab.workloads import Workload

#: The CPUs of each instance.
Placement = Sequence[Sequence[int]]
#: Values for fields of a study's `Trial`, by name. Their `notes` join those that the trial has.
Fields = dict[str, Any]


class Evaluator(ABC):
    """One workload, loaded in the worker for one task. Each measurement returns plain data."""

    #: Whether the task runs backward, which needs more memory.
    needs_gradients = False

    def __init__(
        self,
        workload: Workload,
        device: str | torch.device | None = None,
        placement: Placement = (),
        phases: Sequence[str] = (),
    ) -> None:
        self.placement, self.phases = placement, phases
        #: Called often. It raises once the user has cancelled.
        self.check: Callable[[], None] = lambda: None
        #: What a request leaves for those that follow it, such as a training run.
        self.in_progress: Any = None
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
        require_fit(example_only, model, place, training=self.needs_gradients, copies=len(placement) or 1)
        start = time.perf_counter()
        self.source = prepare(model, (self.batches[0].args, self.batches[0].kwargs))
        self.prepare_s = time.perf_counter() - start
        self.batches = cast_floats(self.batches, self.source.native, torch.float32)
        self.native, self.source = self.source.native, self.source.widened()
        self.set_up()

    @abstractmethod
    def set_up(self) -> None:
        """Make what all recipes share, once the workload is loaded."""

    @property
    @abstractmethod
    def noise(self) -> float:
        """The error of one FP32 run against another."""

    @abstractmethod
    def notes(self) -> list[str]:
        """What a reader must know about how this workload is measured."""

    @abstractmethod
    def speed(self, recipe: Recipe, baseline: Recipe, time_limit: float | None) -> Fields:
        """Set-up time and the error on the example and, given a time limit, the paired timing."""

    @abstractmethod
    def scores(self, recipe: Recipe, seconds: float) -> Fields:
        """The errors over all batches, or over as many as time allows."""

    @abstractmethod
    def ops(self, recipe: Recipe) -> Fields:
        """The operators, conversions and peak memory of one timed call."""

    @abstractmethod
    def errors(self, recipe: Recipe) -> Fields:
        """The error of each layer."""

    def _scored(self, reference: Any, output: Any) -> Fields:
        """A trial's `error`, `outputs` and `notes`, on the example alone."""
        scores = Scores(None)
        scores.add(self.batches[0], reference, output)
        return scores.fields()

    def _record_timing(self, result: Fields, samples: tuple[list[float], list[float]]) -> None:
        result["baseline_ms"], result["samples_ms"] = ([round(ms, 5) for ms in side] for side in samples)
        if (rounds := len(samples[0])) < LEAST_ROUNDS:
            outcome = "the interval is a range" if rounds > 1 else "there is no interval"
            result["notes"].append(f"Only {counted(rounds, 'timed round')}, so {outcome}.")

    def _phase_medians(self, clock: Clock, calls: list[list[float]]) -> dict[str, float]:
        """Each phase's median over `calls`, to which `clock` adds one. With none yet, it makes a few."""
        if not calls:
            while len(calls) < 9 and math.fsum(map(sum, calls)) < 200:
                clock()
        return dict(zip(self.phases, map(statistics.median, zip(*calls, strict=True)), strict=True))
