"""What `tune` returns."""

import math
from dataclasses import dataclass
from functools import cached_property
from html import escape
from typing import Any, NamedTuple

import pandas as pd

from bf16lab.core.display import Card, Displayed
from bf16lab.core.messages import figure
from bf16lab.core.recipe import Recipe
from bf16lab.experiments.study import Study
from bf16lab.study.records import coverage


class Score(NamedTuple):
    """A recipe's metric on all batches, on those of the search, and on the others. NaN where there are none."""

    error: float
    search_error: float
    held_out_error: float
    #: Whether they cover every sample.
    complete: bool = True
    #: The index of the batch with the highest metric. The example is batch 0.
    worst_batch: int = 0

    def within(self, budget: float) -> bool:
        return self.search_error <= budget and not self.held_out_error > budget

    def meets(self, budget: float) -> bool:
        return self.within(budget) and self.complete

    def undecided(self, budget: float) -> bool:
        """Whether it was within the budget when the time ran out."""
        return self.within(budget) and not self.complete


@dataclass(frozen=True, repr=False, eq=False)
class Tuning(Displayed):
    """The result of `tune`."""

    recipe: Recipe
    metric: str
    budget: float
    #: Everything that was timed.
    study: Study
    scores: dict[Recipe, Score]
    #: What the search found out about single modules, worst first.
    blame: pd.DataFrame
    notes: list[str]

    def _score(self, recipe: Recipe) -> Score:
        return self.scores.get(recipe, Score(math.nan, math.nan, math.nan))

    @property
    def error(self) -> float:
        """The metric of the answer, over all samples."""
        return self.scores[self.recipe].error

    @property
    def held_out_error(self) -> float:
        """The answer's metric on the batches that the search did not see. NaN if there is only one batch."""
        return self.scores[self.recipe].held_out_error

    @property
    def missed_budget(self) -> bool:
        """Whether a low precision was tried, and none met the budget."""
        low = [recipe for recipe in self.study.recipes.values() if recipe.precision != "fp32"]
        return bool(low) and not any(self._score(recipe).meets(self.budget) for recipe in low)

    @property
    def speedup(self) -> float:
        """How many times as fast as FP32 eager the answer is."""
        return float(self.tried.loc[self.tried["chosen"], "speedup"].iloc[0])

    @cached_property
    def tried(self) -> pd.DataFrame:
        """A row for each recipe. Here `error` is the metric that was asked for."""
        recipes = list(self.study.recipes.values())
        scores = [self._score(recipe) for recipe in recipes]
        return self.study.summary[
            ["recipe", "status", "median_ms", "speedup", "speedup_low", "speedup_high"]
        ].assign(
            error=[score.error for score in scores],
            held_out_error=[score.held_out_error for score in scores],
            samples=self.study.summary["samples"],
            meets_budget=[score.meets(self.budget) for score in scores],
            chosen=[recipe == self.recipe for recipe in recipes],
            notes=self.study.summary["notes"],
            caveat=[self.study.workload.caveat_for(trial.error_samples) for trial in self.study.trials],
        )

    @property
    def code(self) -> str:
        """The lines to paste, to use the answer."""
        return self.recipe.code

    def plot(self) -> Any:
        """Return a figure of speed against error for all that was tried."""
        from bf16lab import plots  # Here, so that tuning does not load plotly.

        return plots.tradeoff(self.tried, self.budget, self.metric)

    def _card(self) -> Card:
        caveat = self.tried.loc[self.tried["chosen"], "caveat"].iloc[0]
        budget = f"budget {self.budget:g}, on {caveat}" if caveat else f"budget {self.budget:g}"
        title = f"{self.recipe.label}: {self.speedup:.2f}x, {self.metric} {self.error:.2g} ({budget})"
        rows = [["recipe", "speedup", self.metric, "on unseen batches", ""]]
        for row in list[Any](self.tried.itertuples()):
            verdict = "chosen" if row.chosen else "" if row.meets_budget else "over budget"
            if self._score(self.study.recipes[row.recipe]).undecided(self.budget):
                verdict = "checked"
            scored = self.study.trials[row.Index].error_samples
            if part := coverage(scored, self.study.workload.samples):
                verdict = f"{verdict} on {part}".strip()
            numbers = (figure(row.speedup), figure(row.error, 2), figure(row.held_out_error, 2))
            rows.append([row.recipe, *numbers, "failed" if math.isnan(row.error) else verdict])
        return Card(title, rows, notes=self.notes, faint_notes=False)

    def __repr__(self) -> str:
        return f"{super().__repr__()}\n\n{self.code}"

    def _repr_html_(self) -> str:
        return f"{self.as_html()}<pre>{escape(self.code)}</pre>"
