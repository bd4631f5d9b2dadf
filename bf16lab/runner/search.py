"""The requests of `tune` and `blame`."""

import math
import statistics
import time
from collections import defaultdict
from collections.abc import Callable
from itertools import islice, takewhile
from typing import Any

from torch import nn

from bf16lab import metrics, trees
from bf16lab.measure.profile import profile
from bf16lab.modes import exact
from bf16lab.recipe import BEST_FP32, Recipe
from bf16lab.runner.bench import Bench
from bf16lab.transforms.blame import Judge, Repair, Search, repair
from bf16lab.workloads import Batch

MAX_UNSEEN_BATCHES = 8

#: A module with less than this share of the error is no culprit, even if it is most of what is left.
_NEGLIGIBLE = 0.01


class SearchBench(Bench):
    def _scorer(self, metric: metrics.Metric, batches: list[Batch]) -> Callable[[nn.Module], float]:
        references = [self._output(self.variant(Recipe()).model, batch) for batch in batches]
        return lambda model: statistics.fmean(
            metrics.score(metric, reference, self._output(model, batch), batch.kwargs)
            for reference, batch in zip(references, batches, strict=True)
        )

    @property
    def _searched(self) -> int:
        """How many batches a search may see. The next few check its result."""
        return max(1, min(2, len(self.batches) // 3))

    def _judge(self, metric: metrics.Metric, seconds: float) -> Judge:
        deadline, batches = time.monotonic() + seconds, self.batches[: self._searched]
        guide = None
        if metric == "top1":
            has_scores = any(metrics.is_scores(*item) for item in trees.named_tensors(self.reference).items())
            guide = self._scorer("kl", batches) if has_scores else None
        power = 2 if metric in ("relative", "centred") else 1
        return Judge(self._scorer(metric, batches), power, guide, lambda: time.monotonic() > deadline)

    def score(self, recipe: Recipe, metric: metrics.Metric, budget: float) -> tuple[float, float]:
        """The metric on the search's batches and, if that is within the budget, on unseen ones."""
        model, unseen = self.variant(recipe).model, self.batches[self._searched :][:MAX_UNSEEN_BATCHES]
        seen = self._scorer(metric, self.batches[: self._searched])(model)
        if not (unseen and seen <= budget):
            return math.inf if math.isnan(seen) else seen, math.nan
        checked = self._scorer(metric, unseen)(model)
        return seen, math.inf if math.isnan(checked) else checked

    def blame(
        self, recipe: Recipe, metric: metrics.Metric, most: int, seconds: float
    ) -> list[dict[str, Any]]:
        judge = self._judge(metric, seconds)
        judge.score(self.variant(Recipe()).model)  # A metric that does not apply raises here.
        search = Search(self.source, recipe, judge)
        least = _NEGLIGIBLE * search.weight(("",))
        culprits = takewhile(lambda path: search.weight((path,)) >= least, search.culprits())
        return search.rows(list(islice(culprits, most)))

    def repair(self, recipe: Recipe, metric: metrics.Metric, budget: float, seconds: float) -> Repair:
        judge = self._judge(metric, seconds)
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
