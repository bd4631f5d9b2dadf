"""Time and score calls of an optimized model, without gradients."""

import sys
import time
from collections.abc import Callable, Iterator
from functools import cache
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import nn

from bf16lab.core import trees
from bf16lab.core.messages import brief
from bf16lab.core.modes import exact, synchronize
from bf16lab.core.recipe import BEST_FP32, Recipe
from bf16lab.measure import memory
from bf16lab.measure.instances import Instances, take_turns
from bf16lab.measure.layers import layer_errors
from bf16lab.measure.profile import profile_with_memory
from bf16lab.measure.timing import Clock, time_pair
from bf16lab.tasks.evaluator import Evaluator, Fields
from bf16lab.tasks.scoring import Scores
from bf16lab.tasks.variants import Variant, VariantCache
from bf16lab.transforms import optimize
from bf16lab.transforms.inference.applying import apply_recipe
from bf16lab.transforms.inference.assembly import report_of
from bf16lab.transforms.report import Shortfall
from bf16lab.workloads import Batch

#: FP32 outputs beyond this size are computed again for each recipe.
MAX_REFERENCE_BYTES = 256 << 20
_ARRAYS = (torch.Tensor, np.ndarray)


@cache
def _import_compiler() -> None:
    """Import what fusion needs, once in a process, so that no recipe's set-up time includes it."""
    optimize(nn.Identity(), (torch.zeros(1),), BEST_FP32)


def _own_copy(output: Any) -> Any:
    """Copy an output, since a model may reuse its memory in the next call and a metric may write to it."""

    def copy(_: str, array: Any) -> Any:
        return array.copy() if isinstance(array, np.ndarray) else array.clone()

    return trees.map_named(copy, output, kinds=_ARRAYS, fresh=True)


def _bytes_in(output: Any) -> int:
    return sum(
        part.numel() * part.itemsize if isinstance(part, torch.Tensor) else sys.getsizeof(part)
        for part in trees.parts(output)
    )


class CallEvaluator(Evaluator):
    """Measures one forward call. A task that does something else with the model overrides `call`."""

    def call(
        self, model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], next_phase: Callable[[], None]
    ) -> Any:
        """Do what is timed, and return what is scored. A task with phases calls `next_phase` between them."""
        return model(*args, **kwargs)

    def set_up(self) -> None:
        self.variants = VariantCache(self._build, self.source.device, shares_weights=True)
        self.references: list[Any] = []
        self.reference_bytes = 0
        self.reference = _own_copy(self.output(self.variants[Recipe()].model, self.batches[0]))
        self.references.append(self.reference)
        again = self.output(self.variants[Recipe()].model, self.batches[0], seed=1)
        self._noise: float = self._scored(self.reference, again)["error"]

    @property
    def noise(self) -> float:
        return self._noise

    def _build(self, recipe: Recipe) -> Variant:
        if recipe.fusion != "none":
            _import_compiler()
        start = time.perf_counter()
        model = apply_recipe(self.source, recipe)
        return Variant(model, self.prepare_s + time.perf_counter() - start, memory.held_bytes(model))

    def output(self, model: nn.Module, batch: Batch, seed: int = 0) -> Any:
        self.check()
        args, kwargs = trees.clone((batch.args, batch.kwargs))
        with exact(self.source.device, seed):
            return self.call(model, args, kwargs, lambda: None)

    def clock(self, model: nn.Module, calls: list[list[float]] | None = None) -> Clock:
        """A function that runs the example once and returns the milliseconds. `calls` gets those of each phase."""
        source, marks = self.source, list[float]()
        kept = trees.clone(source.call)

        def mark() -> None:
            synchronize(source.device)
            marks.append(time.perf_counter())

        def clock() -> float:
            self.check()
            args, kwargs = trees.clone(kept) if source.seen.writes_inputs else kept
            marks.clear()
            mark()
            self.call(model, args, kwargs, mark)
            mark()
            if calls is not None:
                calls.append([(end - start) * 1e3 for start, end in pairwise(marks)])
            return (marks[-1] - marks[0]) * 1e3

        return clock

    def _serve(self, result: Fields, baseline: Variant, recipe: Variant, time_limit: float) -> None:
        first, second = (
            Instances(self.clock(v.model), self.placement, self.check) for v in (baseline, recipe)
        )
        with first, second:
            take_turns([first, second], time_limit)
            result["baseline_serving"] = first.figures(baseline.held_bytes)
            result["serving"] = second.figures(recipe.held_bytes)
        self._record_timing(result, (first.rounds_ms, second.rounds_ms))
        if (calls := min(len(first.latencies_ms), len(second.latencies_ms))) < 100:
            result["notes"].append(f"With as few as {calls} calls, p99 is about the slowest one.")

    def notes(self) -> list[str]:
        if any(module.training for module in self.workload.model.modules()):
            return ["The model was in training mode. A copy of it was measured in eval mode."]
        return []

    def speed(self, recipe: Recipe, baseline: Recipe, time_limit: float | None) -> Fields:
        against = self.variants[baseline]
        variant = self.variants[recipe]
        report = report_of(variant.model)
        result = self._scored(self.reference, self.output(variant.model, self.batches[0]))
        notes = result["notes"]
        report.fallbacks.clear()
        calls: list[list[float]] = []
        clock = self.clock(variant.model, calls if self.phases else None)
        with exact(self.source.device):
            if time_limit is not None and self.placement:
                self._serve(result, against, variant, time_limit)
            elif time_limit is not None:
                self._record_timing(result, time_pair(self.clock(against.model), clock, time_limit))
            if self.phases:
                result["phases_ms"] = self._phase_medians(clock, calls)
        notes += [note for note in report.notes if note not in self.source.notes]
        noted = {why for _, why in report.left}
        notes += [f"Not run as a graph, as {why}." for why in report.fallbacks if why not in noted]
        notes += dict.fromkeys(why.note for _, why in report.left if isinstance(why, Shortfall))
        return result | {
            "setup_s": variant.setup_s,
            "passes": list(map(list, report.passes)),
            "left": [[module, str(why)] for module, why in report.left],
        }

    def reference_for(self, index: int) -> Any:
        """FP32's output for a batch. The first ones are kept for the next recipe."""
        if index < len(self.references):
            return self.references[index]
        reference = _own_copy(self.output(self.variants[Recipe()].model, self.batches[index]))
        self.reference_bytes += _bytes_in(reference)
        if index == len(self.references) and self.reference_bytes <= MAX_REFERENCE_BYTES:
            self.references.append(reference)
        return reference

    def outputs(
        self, recipe: Recipe, scores: Scores, seconds: float, least: int = 1
    ) -> Iterator[tuple[Batch, Any, Any]]:
        """Yield each batch with FP32's output and the recipe's, and add them to `scores`.

        It ends early once `seconds` have passed and `least` batches are done, or when the recipe raises.
        """
        model, deadline = self.variants[recipe].model, time.monotonic() + seconds
        for index, batch in enumerate(self.batches):
            self.check()
            if index >= least and time.monotonic() > deadline:
                return
            try:
                reference = self.reference_for(index)
            except Exception as error:
                self.check()
                raise ValueError(f"on batch {index} after the example, FP32 raised {brief(error)}") from error
            try:
                repeats_reference = recipe == Recipe() and not self.noise
                output = _own_copy(reference) if repeats_reference else self.output(model, batch)
            except Exception as error:
                self.check()
                scores.add_failure(batch, f"Batch {index}, which FP32 answers, raised {brief(error)}")
                return
            yield batch, reference, output
            scores.add(batch, reference, output)

    def scores(self, recipe: Recipe, seconds: float) -> Fields:
        if len(self.batches) == 1 and self.workload.metric is None:
            return {}  # They came with the speed.
        scores = Scores(self.workload.metric)
        for _ in self.outputs(recipe, scores, seconds):
            pass
        return scores.fields()

    def ops(self, recipe: Recipe) -> Fields:
        variant = self.variants[recipe]
        with exact(self.source.device):
            return profile_with_memory(variant.model, self.clock(variant.model), variant.held_bytes)

    def errors(self, recipe: Recipe) -> Fields:
        if self.noise:
            return {"notes": ["No per-layer error, since FP32 differs from itself."]}
        rows = layer_errors(self.variants[recipe].model, self.source, self.check)
        hidden = ["Compiled code has no layers to measure, so `errors` has the whole model only."]
        return {"errors": rows, "notes": hidden if recipe.fusion == "compile" else []}
