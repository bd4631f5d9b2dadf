"""What `sweep` returns."""

import os
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import pandas as pd

from bf16lab.core.display import Card, Displayed, filled_columns
from bf16lab.core.messages import counted, figure, interval
from bf16lab.core.recipe import Recipe
from bf16lab.experiments.study import Study
from bf16lab.study import files, schema

_FORMAT, _VERSION = "bf16lab-sweep", 1
_COLUMNS = (
    "setting batch instances threads host machine recipe status samples_per_s median_ms speedup speedup_low "
    "speedup_high error notes"
)


def in_fp32(recipe: Recipe) -> Recipe:
    """The same layout and fusion in FP32: what a low precision has to beat."""
    return replace(
        recipe, precision="fp32", casting="precast", keep_fp32=(), update="master", loss_scaling=True
    )


@dataclass(frozen=True)
class Setting:
    """What one point of a sweep asks for."""

    batch: int
    instances: int | None = None
    host: str | None = None

    def words(self) -> str:
        count = self.instances and counted(self.instances, "instance")
        return ", ".join(part for part in (self.host, count, f"batch {self.batch}") if part)


@dataclass(frozen=True)
class Point:
    """One comparison of a sweep: its study or, if the baseline did not run, the reason."""

    setting: Setting
    #: Where an executor ran it.
    host: str = ""
    study: Study | None = None
    problem: str = ""

    @property
    def finished(self) -> bool:
        return self.study is not None and all(trial.status == "ok" for trial in self.study.trials)

    def rows(self) -> list[dict[Any, Any]]:
        setting, study = self.setting, self.study
        own = {
            "setting": setting.words(),
            "batch": setting.batch,
            "instances": setting.instances or 1,
            "host": self.host,
        }
        if study is None:
            return [
                own | {"machine": "", "recipe": Recipe().label, "status": "failed", "notes": self.problem}
            ]
        own |= {"threads": study.machine.threads, "machine": study.machine.device(study.workload.device).name}
        rates = study.summary["median_ms"].map(study.workload.samples_per_s)
        return [own | row for row in study.summary.assign(samples_per_s=rates).to_dict("records")]


@dataclass(frozen=True, repr=False, eq=False)
class Sweep(Displayed):
    """The result of `sweep`: one comparison for each setting.

    Args:
        name: The workload's name.
        recipes: The recipes that were measured against the baseline.
        points: Each setting with its study.
        identity: A digest of the workload and the options. Only a sweep with the same one resumes from this one.
    """

    name: str
    recipes: list[Recipe]
    points: list[Point]
    identity: str = ""

    @cached_property
    def summary(self) -> pd.DataFrame:
        """The summaries of all studies. Each row has its setting, its machine and `samples_per_s`."""
        table = pd.DataFrame([row for point in self.points for row in point.rows()])
        return table.reindex(columns=list(dict.fromkeys([*_COLUMNS.split(), *table])))

    @property
    def best(self) -> Any:
        """The row with the most samples a second, among those whose error is finite. None if there is none."""
        rows = self.summary[self.summary["error"] < float("inf")].dropna(subset="samples_per_s")
        return rows.sort_values("samples_per_s").iloc[-1] if len(rows) else None

    @property
    def _only_batches(self) -> bool:
        return all(point.setting == Setting(point.setting.batch) for point in self.points)

    def pays_from(self, recipe: Recipe) -> int | None:
        """Find the batch size from which a recipe is clearly ahead of FP32, both eager and on the same kernels.

        Args:
            recipe: One of the sweep's recipes.

        Returns:
            The smallest such batch size, or None if the recipe is not ahead at the largest.
        """
        start, rivals = None, {Recipe().label, in_fp32(recipe).label} - {recipe.label}
        for batch, rows in self.summary.dropna(subset="speedup").groupby("batch"):
            own, others = rows[rows["recipe"] == recipe.label], rows[rows["recipe"].isin(rivals)]
            if len(own):
                ahead = own["speedup_low"].min() > others["speedup_high"].max()
                start = (start or int(str(batch))) if ahead else None
        return start

    def _where_it_pays(self) -> Iterator[str]:
        for recipe in self.recipes:
            sizes = self.summary[self.summary["recipe"] == recipe.label].dropna(subset="speedup")["batch"]
            if recipe.precision == "fp32" or sizes.empty:
                continue
            start = self.pays_from(recipe)
            rival = "FP32 on the same kernels" if in_fp32(recipe) in self.recipes else "FP32"
            if start is None:
                yield f"At batch {sizes.max()}, {recipe.label} is not clearly ahead of {rival}."
            else:
                where = "at every batch size tried" if start == sizes.min() else f"from batch {start} on"
                yield f"{recipe.label} is ahead of {rival} {where}."

    @property
    def findings(self) -> list[str]:
        """Sentences on where each recipe pays, or on the best setting, and on what failed."""
        sentences = list(self._where_it_pays()) if self._only_batches else []
        if not self._only_batches and (best := self.best) is not None:
            rate = figure(best["samples_per_s"])
            sentences.append(
                f"The most throughput is {rate} samples/s: {best['recipe']} with {best['setting']}."
            )
        failed = self.summary[self.summary["status"] == "failed"]
        return sentences + [
            f"With {row.setting}, {row.recipe} failed: {row.notes}" for row in failed.itertuples()
        ]

    def plot(self) -> Any:
        """Return a figure of speedup by batch size or, if more than the batch varies, of throughput."""
        from bf16lab import plots  # Here, so that a sweep in a script does not load plotly.

        return (plots.by_batch if self._only_batches else plots.throughput)(self.summary)

    def save(self, path: str | os.PathLike[str]) -> Path:
        """Write the sweep as JSON.

        Args:
            path: The file. If writing fails, an earlier one stays as it was.

        Returns:
            The file that was written.
        """
        points = [
            vars(p) | {"setting": asdict(p.setting), "study": p.study and p.study.document()}
            for p in self.points
        ]
        content = {"name": self.name, "identity": self.identity, "recipes": list(map(asdict, self.recipes))}
        document = {"format": _FORMAT, "version": _VERSION, **content, "points": points}
        return files.write_atomically(path, files.encode(document))

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Sweep":
        """Open a saved sweep.

        Args:
            path: A file that `save` wrote.

        Returns:
            The sweep. A damaged file raises ValueError, which names the field.
        """
        with files.opened(files.read(path), path, _FORMAT, _VERSION) as saved:
            for point in files.objects_at(saved, "points"):
                for study in files.objects_at(point, "study"):
                    files.migrate(study)
            document = schema.checked(saved, schema.Sweep)
            points = [
                Point(
                    Setting(**p["setting"]),
                    p["host"],
                    p["study"] and Study.from_document(p["study"]),
                    p["problem"],
                )
                for p in document["points"]
            ]
            return cls(
                document["name"], [Recipe(**r) for r in document["recipes"]], points, document["identity"]
            )

    def _card(self) -> Card:
        remote = any(point.host for point in self.points)
        rows = [["setting", "threads", "machine", "recipe", "samples/s", "speedup", "interval"]]
        rows[0] += ["ms", "p99 ms", "MB"]
        for row in self.summary.dropna(subset="speedup").to_dict("records"):
            is_baseline = row["recipe"] == Recipe().label
            bounds = "" if is_baseline else interval(row["speedup_low"], row["speedup_high"])
            threads = "" if self._only_batches else f"{row['threads']:.0f}"
            where = row["setting"], threads, row["machine"] if remote else ""
            speed = figure(row["samples_per_s"]), f"{row['speedup']:.2f}x", bounds
            rest = (figure(row.get(name, float("nan"))) for name in ("median_ms", "p99_ms", "memory_mb"))
            rows.append([*where, row["recipe"], *speed, *rest])
        return Card(self.name, filled_columns(rows), self.findings)
