"""Add up a recipe's error and task metric over batches, each weighted by its samples."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

from bf16lab import metrics
from bf16lab.core.messages import brief
from bf16lab.workloads import Batch

#: Pairs of a batch's figure and the samples in that batch.
Weighted = list[tuple[float, int]]


def weighted_mean(values: Sequence[tuple[float, int]]) -> float:
    """The mean over samples. NaN if there are none."""
    total = sum(samples for _, samples in values)
    return sum(value * (samples / total) for value, samples in values if samples) if total else math.nan


def scorable(batches: list[Batch]) -> list[Batch]:
    """The batches that a loss applies to: those with labels. If none has any, the loss needs none."""
    return [batch for batch in batches if batch.target is not None] or batches


def label_count(batch: Batch) -> int:
    """A batch's weight in a figure that uses its labels.

    A vector of labels is a surer count than the input's first dimension, which may be time steps or nodes.
    """
    return len(batch.target) if getattr(batch.target, "ndim", None) == 1 else batch.samples


class Scores:
    """The figures of the batches that have been added so far."""

    def __init__(self, task_metric: Callable[[Any, Any], float] | None) -> None:
        self.task_metric = task_metric
        self.errors: Weighted = []
        self.metrics: Weighted = []
        self.labelled = 0
        self.outputs: dict[str, dict[str, Weighted]] = {}
        self.notes: list[str] = []

    def add(self, batch: Batch, reference: Any, output: Any) -> None:
        try:
            error = metrics.worst_error(reference, output, batch.kwargs)
            rows = metrics.describe_outputs(reference, output, batch.kwargs)
        except metrics.MismatchError as mismatch:
            error, rows = math.inf, []
            self.notes = self.notes or [f"Mismatch: {mismatch}"]
        self.errors.append((error, batch.samples))
        for row in rows:
            columns = self.outputs.setdefault(row.pop("output"), defaultdict(list))
            for column, value in row.items():
                columns[column].append((value, batch.samples))
        if self.task_metric is not None and batch.target is not None:
            try:
                self.metrics.append((float(self.task_metric(output, batch.target)), label_count(batch)))
                self.labelled += batch.samples
            except Exception as failure:  # The error needs no labels, so it is still worth having.
                self.notes.append(f"No task_metric: {brief(failure)}")
                self.task_metric, self.metrics, self.labelled = None, [], 0

    def add_failure(self, batch: Batch, note: str) -> None:
        """Count a batch that FP32 answers and the recipe does not, with an infinite error."""
        self.errors.append((math.inf, batch.samples))
        self.notes.append(note)

    def fields(self) -> dict[str, Any]:
        """The fields of a `Trial`."""
        return {
            "error": weighted_mean(self.errors),
            "error_samples": sum(samples for _, samples in self.errors),
            "task_metric": weighted_mean(self.metrics),
            "metric_samples": self.labelled,
            "outputs": [
                {"output": name, **{column: _combined(column, values) for column, values in columns.items()}}
                for name, columns in self.outputs.items()
            ],
            "notes": self.notes,
        }


def _combined(column: str, values: Weighted) -> float:
    if column == "max_abs":
        return max(value for value, _ in values)
    if column == "nonfinite":
        return sum(value for value, _ in values)
    # An output of zeros has no cosine.
    return weighted_mean([pair for pair in values if not math.isnan(pair[0])])
