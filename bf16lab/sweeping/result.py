"""What `sweep` returns."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import pandas as pd

from bf16lab.messages import as_columns, as_html_card, as_html_table, bullets, figure
from bf16lab.recipe import Recipe
from bf16lab.study import Study

_COLUMNS = [
    "batch",
    "recipe",
    "status",
    "median_ms",
    "speedup",
    "speedup_low",
    "speedup_high",
    "error",
    "notes",
]


def in_fp32(recipe: Recipe) -> Recipe:
    """The same layout and fusion in FP32: what a low precision has to beat."""
    return replace(
        recipe, precision="fp32", casting="precast", keep_fp32=(), update="master", loss_scaling=True
    )


@dataclass(frozen=True)
class Point:
    """One comparison of a sweep: its study or, if the baseline did not run, the reason."""

    batch: int
    study: Study | None = None
    problem: str = ""


@dataclass(frozen=True, repr=False, eq=False)
class Sweep:
    name: str
    recipes: list[Recipe]
    points: list[Point]

    @cached_property
    def summary(self) -> pd.DataFrame:
        """The summaries of all studies, with `batch` and `samples_per_s`."""
        failure = {"recipe": Recipe().label, "status": "failed"}
        rows = [
            {"batch": point.batch, **row}
            for point in self.points
            for row in (
                point.study.summary.to_dict("records")
                if point.study
                else [failure | {"notes": point.problem}]
            )
        ]
        table = pd.DataFrame(rows)
        table = table.reindex(columns=list(dict.fromkeys([*_COLUMNS, *table])))
        return table.assign(samples_per_s=1e3 * table["batch"] / table["median_ms"])

    def pays_from(self, recipe: Recipe) -> int | None:
        """The smallest batch from which on the recipe is clearly ahead of FP32, eager and on the same kernels."""
        start, rivals = None, {Recipe().label, in_fp32(recipe).label} - {recipe.label}
        for batch, rows in self.summary.dropna(subset="speedup").groupby("batch"):
            own, others = rows[rows["recipe"] == recipe.label], rows[rows["recipe"].isin(rivals)]
            if len(own):
                ahead = own["speedup_low"].iloc[0] > others["speedup_high"].max()
                start = (start or int(str(batch))) if ahead else None
        return start

    @property
    def findings(self) -> list[str]:
        sentences = []
        for recipe in self.recipes:
            rows = self.summary[self.summary["recipe"] == recipe.label].dropna(subset="speedup")
            if recipe.precision == "fp32" or rows.empty:
                continue
            start, sizes = self.pays_from(recipe), rows["batch"]
            rival = "FP32" + " on the same kernels" * (in_fp32(recipe) in self.recipes)
            if start is None:
                sentences.append(f"At batch {sizes.max()}, {recipe.label} is not clearly ahead of {rival}.")
            else:
                where = "at every batch size tried" if start == sizes.min() else f"from batch {start} on"
                sentences.append(f"{recipe.label} is ahead of {rival} {where}.")
        failed = self.summary[self.summary["status"] == "failed"]
        return sentences + [f"At batch {r.batch}, {r.recipe} failed: {r.notes}" for r in failed.itertuples()]

    def plot(self) -> Any:
        from bf16lab import plots  # Here, so that a sweep in a script does not load plotly.

        return plots.by_batch(self.summary)

    def _cells(self) -> list[list[str]]:
        rows = [["batch", "recipe", "ms", "samples/s", "speedup", "interval"]]
        for row in list[Any](self.summary.dropna(subset="speedup").itertuples()):
            interval = f"{row.speedup_low:.2f} to {row.speedup_high:.2f}" * (row.recipe != Recipe().label)
            numbers = figure(row.median_ms), figure(row.samples_per_s), f"{row.speedup:.2f}x"
            rows.append([str(row.batch), row.recipe, *numbers, interval])
        return rows

    def __repr__(self) -> str:
        return "\n".join([self.name, *as_columns(self._cells()), *(f"* {text}" for text in self.findings)])

    def _repr_html_(self) -> str:
        return as_html_card(self.name, as_html_table(self._cells()), bullets(self.findings))
