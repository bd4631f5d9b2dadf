"""The requests of `tune` and `blame`."""

import math
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from itertools import islice, takewhile
from typing import Any

from torch import nn

from bf16lab import metrics
from bf16lab.core import trees
from bf16lab.core.modes import exact
from bf16lab.core.recipe import BEST_FP32, Recipe
from bf16lab.measure.profile import profile
from bf16lab.runner.bench import Bench
from bf16lab.runner.scoring import Scores, Weighted, weighted_mean
from bf16lab.transforms.inference.blame import Judge, Repair, Search, repair

#: About how often `blame` runs the model on each batch.
_RUNS_OF_A_SEARCH = 60

#: A module with less than this share of the error is no culprit, even if it is most of what is left.
_NEGLIGIBLE = 0.01


class SearchBench(Bench):
    def _scorer(self, metric: metrics.Metric, indices: Sequence[int]) -> Callable[[nn.Module], float]:
        """A function that scores a model on the batches at these indices."""

        def score(model: nn.Module, index: int) -> tuple[float, int]:
            batch, reference = self.batches[index], self._reference_for(index)
            return metrics.score(metric, reference, self._output(model, batch), batch.kwargs), batch.samples

        return lambda model: weighted_mean([score(model, index) for index in indices])

    @property
    def _searched(self) -> int:
        """How many batches the search of `tune` may see. All the others check its result."""
        return max(1, min(2, len(self.batches) // 3))

    def _judge(self, metric: metrics.Metric, indices: Sequence[int], seconds: float) -> Judge:
        deadline, guide = time.monotonic() + seconds, None
        if metric == "top1":
            has_scores = any(metrics.is_scores(*item) for item in trees.named_tensors(self.reference).items())
            guide = self._scorer("kl", indices) if has_scores else None
        power = 2 if metric in ("relative", "centred") else 1
        return Judge(self._scorer(metric, indices), power, guide, lambda: time.monotonic() > deadline)

    def check_budget(
        self, recipe: Recipe, metric: metrics.Metric, budget: float, seconds: float
    ) -> tuple[list[float], int, dict[str, Any]]:
        """Score the search's batches and, if they are within the budget, the others.

        Returns:
            The metric on all of those, on the search's and on the others; the index of the worst batch;
            and a trial's scores on the same batches, which say how many samples those are.
        """
        scores, values = Scores(self.workload.metric), Weighted()
        for batch, reference, output in self._outputs(recipe, scores, seconds, least=self._searched + 1):
            if len(values) == self._searched and weighted_mean(values) > budget:
                break
            value = metrics.score(metric, reference, output, batch.kwargs)
            values.append((math.inf if math.isnan(value) else value, batch.samples))
        values += scores.errors[len(values) :]  # A batch on which the recipe raised counts as infinite.
        seen, unseen = values[: self._searched], values[self._searched :]
        worst = max(range(len(values)), key=lambda index: values[index][0])
        return [weighted_mean(part) for part in (values, seen, unseen)], worst, scores.fields()

    def blame(
        self, recipe: Recipe, metric: metrics.Metric, most: int, seconds: float
    ) -> tuple[list[dict[str, Any]], int]:
        """The table's rows, and how many samples they rest on: all, if the search has time for all."""
        start = time.monotonic()
        self._scorer(metric, [0])(self.variant(Recipe()).model)  # A metric that does not apply raises here.
        affordable = seconds / (_RUNS_OF_A_SEARCH * (time.monotonic() - start))
        count = int(min(len(self.batches), max(self._searched, affordable)))
        search = Search(self.source, recipe, self._judge(metric, range(count), seconds))
        least = _NEGLIGIBLE * search.weight(("",))
        culprits = takewhile(lambda path: search.weight((path,)) >= least, search.culprits())
        return search.rows(list(islice(culprits, most))), sum(b.samples for b in self.batches[:count])

    def repair(
        self, recipe: Recipe, metric: metrics.Metric, budget: float, more: list[int], seconds: float
    ) -> Repair:
        """The modules to keep in FP32. The search sees its usual batches, and those at the indices in `more`."""
        judge = self._judge(metric, sorted({*range(self._searched), *more}), seconds)
        wide, narrow = self._module_ms(BEST_FP32), self._module_ms(recipe)
        floor = 1e-3 * wide[""]

        def ms_lost(path: str) -> float:
            return max(wide[path] - narrow[path], 0.05 * wide[path], floor)

        return repair(self.source, recipe, judge, budget, ms_lost)

    def _module_ms(self, recipe: Recipe) -> dict[str, float]:
        """Each module's time with all inside it. Zero for a recipe that fails, which a search may yet mend."""
        totals: dict[str, float] = defaultdict(float, {"": 1e-6})
        try:
            model = self.variant(recipe).model
        except Exception:
            return totals
        with exact(self.source.device):
            rows = profile(model, self._caller(model), 1, reorders=False)["ops"]
        for row in rows:
            names = row["module"].split(".") if row["module"] else []
            for depth in range(len(names) + 1):
                totals[".".join(names[:depth])] += row["self_ms"]
        return totals
