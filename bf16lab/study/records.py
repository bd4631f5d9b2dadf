"""What a study holds. docs/study-format.md describes these fields as they are saved."""

import math
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from bf16lab.core.messages import randomness
from bf16lab.core.recipe import Recipe

Rows = list[dict[str, Any]]


def coverage(scored: int | None, total: int | None) -> str:
    """Words such as "64 of 400 samples". Empty if all were scored, or if a file did not record it."""
    return f"{scored} of {total} samples" if scored and total and scored < total else ""


@dataclass(frozen=True, kw_only=True)
class WorkloadInfo:
    """The workload that was measured, without its weights or data."""

    name: str
    inputs: str
    task: str
    #: The samples in one call, if known.
    batch: int | None = None
    #: The samples in all batches together, if known.
    samples: int | None = None
    #: The CPUs of each instance. Empty for one process that is not pinned.
    placement: list[list[int]] = field(default_factory=list)
    device: str
    random_weights: bool
    random_inputs: bool
    #: The name of the task metric, if there is one.
    metric: str | None
    #: The error of one FP32 run against another.
    noise: float
    notes: list[str]

    def samples_per_s(self, ms: float) -> float:
        """Of all instances together, if each takes this long for a call."""
        return 1e3 * (len(self.placement) or 1) * (self.batch or 1) / ms

    @property
    def caveat(self) -> str:
        """What must be said beside any error figure."""
        return randomness(self.random_weights, self.random_inputs)

    def caveat_for(self, scored: int | None) -> str:
        """What must be said beside a figure that rests on this many samples."""
        return ", ".join(filter(None, [self.caveat, coverage(scored, self.samples)]))


@dataclass(frozen=True, kw_only=True)
class Trial:
    """All that was measured of one recipe."""

    recipe: Recipe
    status: Literal["ok", "failed"] = "ok"
    notes: list[str] = field(default_factory=list)
    setup_s: float = math.nan
    #: Each round's time for the recipe and, in the same round, for the baseline.
    samples_ms: list[float] = field(default_factory=list)
    baseline_ms: list[float] = field(default_factory=list)
    #: With instances: `p50_ms`, `p99_ms`, `calls` and `memory_mb`, for the recipe and for the baseline beside it.
    serving: dict[str, float] = field(default_factory=dict)
    baseline_serving: dict[str, float] = field(default_factory=dict)
    error: float = math.nan
    task_metric: float = math.nan
    #: How many samples the errors rest on, and how many the task metric does. 0 where that is not known.
    error_samples: int = 0
    metric_samples: int = 0
    peak_mb: float = math.nan
    passes: list[list[str]] = field(default_factory=list)
    left: list[list[str]] = field(default_factory=list)
    outputs: Rows = field(default_factory=list)
    ops: Rows = field(default_factory=list)
    conversions: Rows = field(default_factory=list)
    errors: Rows = field(default_factory=list)
    #: The median time of each of the task's phases.
    phases_ms: dict[str, float] = field(default_factory=dict)
    #: The gradients' error, in all and by parameter.
    gradient_error: float = math.nan
    gradients: Rows = field(default_factory=list)
    #: One call, as (name, category, start, duration) in microseconds.
    timeline: list[list[Any]] = field(default_factory=list)

    def updated(self, fields: dict[str, Any]) -> "Trial":
        """A copy with the fields that the worker sent. Their notes join its own."""
        notes = list(dict.fromkeys([*self.notes, *fields.get("notes", [])]))
        return replace(replace(self, **fields), notes=notes)

    def failed(self, error: Exception) -> "Trial":
        """A copy that is marked as failed, with the error as its only note."""
        return replace(self, status="failed", notes=[str(error)])
