"""What a comparison measured, as tables and as a file."""

import json
import os
from collections import Counter
from dataclasses import dataclass, field
from datetime import UTC, datetime
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, Self

import pandas as pd

from bf16lab.core.messages import unknown
from bf16lab.core.recipe import Recipe
from bf16lab.hardware import Machine
from bf16lab.study import files, tables, waterfall
from bf16lab.study.records import Trial, WorkloadInfo
from bf16lab.tasks import Task, get_task


@dataclass(frozen=True, repr=False, eq=False)
class Measurements:
    """Raw samples, the workload and the machine. Each table is derived from them on first use."""

    workload: WorkloadInfo
    machine: Machine
    #: The baseline comes first.
    trials: list[Trial]
    created: str = field(default_factory=lambda: datetime.now(UTC).isoformat(timespec="seconds"))

    @property
    def task(self) -> Task:
        """What was timed and scored."""
        return get_task(self.workload.task)

    @cached_property
    def labels(self) -> list[str]:
        """Each trial's name in the `recipe` columns. A recipe that was measured again gets a number."""
        seen: Counter[str] = Counter()
        labels = []
        for label in (trial.recipe.label for trial in self.trials):
            seen[label] += 1
            labels.append(label if seen[label] == 1 else f"{label} ({seen[label]})")
        return labels

    @property
    def _trials(self) -> dict[str, Trial]:
        return dict(zip(self.labels, self.trials, strict=True))

    @cached_property
    def recipes(self) -> dict[str, Recipe]:
        """The recipe behind each label."""
        return {label: trial.recipe for label, trial in self._trials.items()}

    @cached_property
    def summary(self) -> pd.DataFrame:
        """A row for each recipe: time, speedup with its interval, error, set-up time, memory, notes."""
        return tables.summary(self._trials, self.workload)

    @cached_property
    def ops(self) -> pd.DataFrame:
        """The time of one call, by module and operator."""
        return tables.ops(self._trials)

    @cached_property
    def conversions(self) -> pd.DataFrame:
        """The reorders, casts and layout copies of one call."""
        return tables.conversions(self._trials)

    @cached_property
    def errors(self) -> pd.DataFrame:
        """The error and range of each module call."""
        return tables.on_example(tables.errors(self._trials), self.workload)

    @cached_property
    def gradients(self) -> pd.DataFrame:
        """For training: the error of each parameter's gradient."""
        return tables.on_example(tables.gradients(self._trials), self.workload)

    @cached_property
    def outputs(self) -> pd.DataFrame:
        """The error of each output, by several metrics."""
        return tables.outputs(self._trials, self.workload)

    @cached_property
    def passes(self) -> pd.DataFrame:
        """Which graph passes fired where, and what was left."""
        return tables.passes(self._trials)

    @cached_property
    def waterfall(self) -> pd.DataFrame:
        """The steps of the standard ladder that this study holds, each with its gain."""
        return waterfall.waterfall(self.summary)

    def line_up(self, *recipes: Recipe | str, by: Literal["module", "kind"] = "module") -> pd.DataFrame:
        """Put the times of recipes side by side.

        Args:
            *recipes: Recipes or their labels. By default, all that were profiled.
            by: "module", or "kind" for the kind of work.

        Returns:
            Milliseconds, with a column for each recipe.
        """
        if by not in ("module", "kind"):
            raise unknown("grouping", by, ("module", "kind"))
        labels = list(map(self._label, recipes))
        return tables.line_up(self.ops, list(dict.fromkeys(labels or self.ops["recipe"])), by)

    def _label(self, recipe: Recipe | str) -> str:
        label = recipe.label if isinstance(recipe, Recipe) else recipe
        if label not in self.labels:
            raise unknown("recipe", label, self.labels)
        return label

    def export_trace(self, path: str | os.PathLike[str]) -> Path:
        """Write one call of each recipe in the Trace Event format, which Perfetto opens.

        Args:
            path: The file. If writing fails, an earlier one stays as it was.

        Returns:
            The file that was written.
        """
        events: list[dict[str, object]] = []
        for number, (label, trial) in enumerate(self._trials.items(), start=1):
            track = {"pid": number, "tid": number}
            events.append({"ph": "M", "name": "process_name", "args": {"name": label}, **track})
            for name, category, start, duration in trial.timeline:
                events.append(
                    {"ph": "X", "name": name, "cat": category, "ts": start, "dur": duration, **track}
                )
        return files.write_atomically(path, json.dumps({"traceEvents": events}))

    def document(self) -> dict[str, Any]:
        """Return the study as the plain dicts and lists that are saved."""
        return files.as_document(self.created, self.workload, self.machine, self.trials)

    @classmethod
    def from_document(cls, document: dict[str, Any]) -> Self:
        """Open a study from plain dicts and lists.

        Args:
            document: What `document` returned. One of an earlier format is updated in place.

        Returns:
            The study.
        """
        return cls(**files.from_document(document))

    def to_json(self) -> str:
        """Return the text that `save` writes."""
        return files.encode(self.document())

    @classmethod
    def from_json(cls, text: str | bytes, origin: object = "The text") -> Self:
        """Open a study from text.

        Args:
            text: What `to_json` returned.
            origin: What to call the text in an error message.

        Returns:
            The study. Damaged input raises ValueError, which names the field.
        """
        with files.opened(text, origin, files.FORMAT, files.VERSION) as document:
            return cls.from_document(document)

    def save(self, path: str | os.PathLike[str]) -> Path:
        """Write the study as JSON.

        Args:
            path: The file. If writing fails, an earlier one stays as it was.

        Returns:
            The file that was written.
        """
        return files.write_atomically(path, self.to_json())

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """Open a saved study, of this format or an earlier one.

        Args:
            path: A file that `save` wrote.

        Returns:
            The study. Damaged input raises ValueError, which names the field.
        """
        return cls.from_json(files.read(path), path)
