"""The requests of `tune` and `blame`."""

import math
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import islice, takewhile
from typing import Any, NamedTuple

from torch import nn

from bf16lab import metrics
from bf16lab.core import trees
from bf16lab.core.modes import exact
from bf16lab.core.recipe import BEST_FP32, Recipe
from bf16lab.measure.profile import profile
from bf16lab.tasks.calls import CallEvaluator
from bf16lab.tasks.evaluator import Fields
from bf16lab.tasks.scoring import Scores, Weighted, weighted_mean
from bf16lab.transforms.inference.blame import Judge, Repair, Search, repair

#: About how often `blame` runs the model on each batch.
_RUNS_OF_A_SEARCH = 60

#: A module with less than this share of the error is no culprit, even if it is most of what is left.
_NEGLIGIBLE = 0.01


class Checked(NamedTuple):
    """The metric on all batches that were run, on those that the search sees, and on the others."""

    error: float
    search_error: float
    held_out_error: float
    worst_batch: int
    #: A trial's scores on the same batches, which say how many samples those are.
    fields: Fields


@dataclass(frozen=True)
class CheckBudget:
    """Score the search's batches and, if they are within the budget, the others."""

    recipe: Recipe
    metric: metrics.Metric
    budget: float
    seconds: float

    def run(self, evaluator: CallEvaluator) -> Checked:
        scores, values, searched = Scores(evaluator.workload.metric), Weighted(), _searched(evaluator)
        for batch, reference, output in evaluator.outputs(self.recipe, scores, self.seconds, searched + 1):
            if len(values) == searched and weighted_mean(values) > self.budget:
                break
            value = metrics.score(self.metric, reference, output, batch.kwargs)
            values.append((math.inf if math.isnan(value) else value, batch.samples))
        values += scores.errors[len(values) :]  # A batch on which the recipe raised counts as infinite.
        overall, seen, unseen = map(weighted_mean, (values, values[:searched], values[searched:]))
        worst = max(range(len(values)), key=lambda index: values[index][0])
        return Checked(overall, seen, unseen, worst, scores.fields())


@dataclass(frozen=True)
class FindCulprits:
    """The rows of `blame`, and how many samples they rest on: all, if the search has time for all."""

    recipe: Recipe
    metric: metrics.Metric
    most: int
    seconds: float

    def run(self, evaluator: CallEvaluator) -> tuple[list[dict[str, Any]], int]:
        start, batches = time.monotonic(), evaluator.batches
        # A metric that does not apply raises here.
        _scorer(evaluator, self.metric, [0])(evaluator.variants[Recipe()].model)
        affordable = self.seconds / (_RUNS_OF_A_SEARCH * (time.monotonic() - start))
        count = int(min(len(batches), max(_searched(evaluator), affordable)))
        search = Search(
            evaluator.source, self.recipe, _judge(evaluator, self.metric, range(count), self.seconds)
        )
        least = _NEGLIGIBLE * search.weight(("",))
        culprits = takewhile(lambda path: search.weight((path,)) >= least, search.culprits())
        return search.rows(list(islice(culprits, self.most))), sum(b.samples for b in batches[:count])


@dataclass(frozen=True)
class FindModulesToKeep:
    """The cheapest modules to keep in FP32 for the recipe to meet the budget."""

    recipe: Recipe
    metric: metrics.Metric
    budget: float
    #: The indices of batches that the search sees beside its usual ones.
    more_batches: Sequence[int]
    seconds: float

    def run(self, evaluator: CallEvaluator) -> Repair:
        indices = sorted({*range(_searched(evaluator)), *self.more_batches})
        judge = _judge(evaluator, self.metric, indices, self.seconds)
        wide, narrow = _module_ms(evaluator, BEST_FP32), _module_ms(evaluator, self.recipe)
        floor = 1e-3 * wide[""]

        def ms_lost(path: str) -> float:
            return max(wide[path] - narrow[path], 0.05 * wide[path], floor)

        return repair(evaluator.source, self.recipe, judge, self.budget, ms_lost)


def _searched(evaluator: CallEvaluator) -> int:
    """How many batches the search of `tune` may see. All the others check its result."""
    return max(1, min(2, len(evaluator.batches) // 3))


def _scorer(
    evaluator: CallEvaluator, metric: metrics.Metric, indices: Sequence[int]
) -> Callable[[nn.Module], float]:
    """A function that scores a model on the batches at these indices."""

    def score(model: nn.Module, index: int) -> tuple[float, int]:
        batch, reference = evaluator.batches[index], evaluator.reference_for(index)
        return metrics.score(metric, reference, evaluator.output(model, batch), batch.kwargs), batch.samples

    return lambda model: weighted_mean([score(model, index) for index in indices])


def _judge(evaluator: CallEvaluator, metric: metrics.Metric, indices: Sequence[int], seconds: float) -> Judge:
    deadline, guide = time.monotonic() + seconds, None
    if metric == "top1":
        has_scores = any(
            metrics.is_scores(*item) for item in trees.named_tensors(evaluator.reference).items()
        )
        guide = _scorer(evaluator, "kl", indices) if has_scores else None
    power = 2 if metric in ("relative", "centred") else 1
    return Judge(_scorer(evaluator, metric, indices), power, guide, lambda: time.monotonic() > deadline)


def _module_ms(evaluator: CallEvaluator, recipe: Recipe) -> dict[str, float]:
    """Each module's time with all inside it. Zero for a recipe that fails, which keeping modules may cure."""
    totals: dict[str, float] = defaultdict(float, {"": 1e-6})
    try:
        model = evaluator.variants[recipe].model
    except Exception:
        return totals
    with exact(evaluator.source.device):
        rows = profile(model, evaluator.clock(model), 1, reorders=False)["ops"]
    for row in rows:
        names = row["module"].split(".") if row["module"] else []
        for depth in range(len(names) + 1):
            totals[".".join(names[:depth])] += row["self_ms"]
    return totals
