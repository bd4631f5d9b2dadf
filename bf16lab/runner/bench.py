"""The requests of `compare`, for inference."""

import sys
import time
from collections.abc import Callable, Iterator
from functools import cache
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
from bf16lab.runner.base import BaseBench, Placement, Variant
from bf16lab.runner.scoring import Scores
from bf16lab.transforms import optimize
from bf16lab.transforms.inference.applying import apply_recipe
from bf16lab.transforms.inference.assembly import report_of
from bf16lab.transforms.report import Shortfall
from bf16lab.workloads import Batch, Workload

#: FP32 outputs beyond this size are computed again for each recipe.
MAX_REFERENCE_BYTES = 256 << 20
_ARRAYS = (torch.Tensor, np.ndarray)


@cache
def _import_compiler() -> None:
    """Paid once in a process, and so left out of any one recipe's set-up time."""
    optimize(nn.Identity(), (torch.zeros(1),), BEST_FP32)


def _weight_bytes(variant: Variant) -> int:
    return variant.held_bytes


def _own_copy(output: Any) -> Any:
    """A model may reuse an output's memory in its next call, and a metric may write to it."""

    def copy(_: str, array: Any) -> Any:
        return array.copy() if isinstance(array, np.ndarray) else array.clone()

    return trees.map_named(copy, output, kinds=_ARRAYS, fresh=True)


def _bytes_in(output: Any) -> int:
    return sum(
        part.numel() * part.itemsize if isinstance(part, torch.Tensor) else sys.getsizeof(part)
        for part in trees.parts(output)
    )


class Bench(BaseBench):
    shares_weights = True

    def __init__(
        self, workload: Workload, device: str | torch.device | None, placement: Placement = (), *, owned: bool
    ) -> None:
        super().__init__(workload, device, placement, owned=owned)
        self.references: list[Any] = []
        self.reference_bytes = 0
        self.reference = _own_copy(self._output(self.variant(Recipe()).model, self.batches[0]))
        self.references.append(self.reference)
        again = self._output(self.variant(Recipe()).model, self.batches[0], seed=1)
        self.noise = self._scored(self.reference, again)["error"]

    def _build(self, recipe: Recipe) -> Variant:
        if recipe.fusion != "none":
            _import_compiler()
        start = time.perf_counter()
        model = apply_recipe(self.source, recipe)
        return Variant(model, self.prepare_s + time.perf_counter() - start, memory.held_bytes(model))

    def _output(self, model: nn.Module, batch: Batch, seed: int = 0) -> Any:
        self.check()
        args, kwargs = trees.clone((batch.args, batch.kwargs))
        with exact(self.source.device, seed):
            return model(*args, **kwargs)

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

    def _serve(self, result: dict[str, Any], baseline: Variant, recipe: Variant, time_limit: float) -> None:
        first, second = (
            Instances(self._caller(v.model), self.placement, self.check) for v in (baseline, recipe)
        )
        with first, second:
            take_turns([first, second], time_limit)
            result["baseline_serving"] = first.figures(_weight_bytes(baseline))
            result["serving"] = second.figures(_weight_bytes(recipe))
        self._record(result, (first.rounds_ms, second.rounds_ms))
        if (calls := min(len(first.latencies_ms), len(second.latencies_ms))) < 100:
            result["notes"].append(f"With as few as {calls} calls, p99 is about the slowest one.")

    def _notes(self) -> list[str]:
        training = any(module.training for module in self.workload.model.modules())
        return ["The model was in training mode. A copy of it was measured in eval mode."] * training

    def speed(self, recipe: Recipe, baseline: Recipe, time_limit: float | None) -> dict[str, Any]:
        """Set-up time and error and, given a time limit, the paired timing."""
        against = self.variant(baseline)
        variant = self.variant(recipe)
        report = report_of(variant.model)
        result = self._scored(self.reference, self._output(variant.model, self.batches[0]))
        notes = result["notes"]
        report.fallbacks.clear()
        if time_limit is not None:
            with exact(self.source.device):
                if self.placement:
                    self._serve(result, against, variant, time_limit)
                else:
                    self._time(result, self._caller(against.model), self._caller(variant.model), time_limit)
        notes += [note for note in report.notes if note not in self.source.notes]
        notes += [
            f"Not run as a graph, as {why}." for why in report.fallbacks if not any(why in n for n in notes)
        ]
        notes += dict.fromkeys(why.note for _, why in report.left if isinstance(why, Shortfall))
        return result | {
            "setup_s": variant.setup_s,
            "passes": list(map(list, report.passes)),
            "left": [[module, str(why)] for module, why in report.left],
        }

    def _reference_for(self, index: int) -> Any:
        """FP32's output for a batch. The first ones are kept for the next recipe."""
        if index < len(self.references):
            return self.references[index]
        reference = _own_copy(self._output(self.variant(Recipe()).model, self.batches[index]))
        self.reference_bytes += _bytes_in(reference)
        if index == len(self.references) and self.reference_bytes <= MAX_REFERENCE_BYTES:
            self.references.append(reference)
        return reference

    def _outputs(
        self, recipe: Recipe, scores: Scores, seconds: float, least: int = 1
    ) -> Iterator[tuple[Batch, Any, Any]]:
        """Yield each batch with FP32's output and the recipe's, and add them to `scores`.

        It ends early once `seconds` have passed and `least` batches are done, or when the recipe raises.
        """
        model, deadline = self.variant(recipe).model, time.monotonic() + seconds
        for index, batch in enumerate(self.batches):
            self.check()
            if index >= least and time.monotonic() > deadline:
                return
            try:
                reference = self._reference_for(index)
            except Exception as error:
                self.check()
                raise ValueError(f"on batch {index} after the example, FP32 raised {brief(error)}") from error
            try:
                repeats_reference = recipe == Recipe() and not self.noise
                output = _own_copy(reference) if repeats_reference else self._output(model, batch)
            except Exception as error:
                self.check()
                scores.add_failure(batch, f"Batch {index}, which FP32 answers, raised {brief(error)}")
                return
            yield batch, reference, output
            scores.add(batch, reference, output)

    def scores(self, recipe: Recipe, seconds: float) -> dict[str, Any]:
        """The error, the outputs' table and the task metric over all batches, or as many as time allows."""
        if len(self.batches) == 1 and self.workload.metric is None:
            return {}  # They came with the speed.
        scores = Scores(self.workload.metric)
        for _ in self._outputs(recipe, scores, seconds):
            pass
        return scores.fields()

    def ops(self, recipe: Recipe) -> dict[str, Any]:
        variant = self.variant(recipe)
        with exact(self.source.device):
            return profile_with_memory(variant.model, self._caller(variant.model), _weight_bytes(variant))

    def errors(self, recipe: Recipe) -> dict[str, Any]:
        if self.noise:
            return {"notes": ["No per-layer error, since FP32 differs from itself."]}
        rows = layer_errors(self.variant(recipe).model, self.source, self.check)
        hidden = ["Compiled code has no layers to measure, so `errors` has the whole model only."]
        return {"errors": rows, "notes": hidden if recipe.fusion == "compile" else []}
