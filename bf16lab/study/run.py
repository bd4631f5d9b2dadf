"""One recipe of one study, and the headline figures that the dashboard and the report show for it."""

import math
import statistics
from dataclasses import dataclass
from html import escape
from typing import Any

import pandas as pd

from bf16lab.core.messages import figure, interval
from bf16lab.measure.timing import LEAST_ROUNDS
from bf16lab.study.measurements import Measurements
from bf16lab.study.records import Trial, coverage

_FAINT = 'style="font-size:11px;opacity:.75;line-height:1.35"'


@dataclass(frozen=True)
class Run:
    study: Measurements
    label: str
    #: What tells it from the same recipe in another study, such as "batch 8".
    remark: str = ""

    @property
    def name(self) -> str:
        return f"{self.label} ({self.remark})" if self.remark else self.label

    @property
    def trial(self) -> Trial:
        return self.study.trials[self.study.labels.index(self.label)]

    @property
    def baseline(self) -> "Run":
        return Run(self.study, self.study.labels[0], self.remark)

    @property
    def row(self) -> Any:
        return self.study.summary.iloc[self.study.labels.index(self.label)]

    def on_part(self, scored: int) -> str:
        """Words to follow a figure that rests on only `scored` of the samples. Otherwise empty."""
        part = coverage(scored, self.study.workload.samples)
        return f" on {part}" if part else ""

    def rows(self, table: str) -> pd.DataFrame:
        """Its part of one of the study's tables, under its `name`."""
        whole: pd.DataFrame = getattr(self.study, table)
        return whole[whole["recipe"] == self.label].assign(recipe=self.name)


def side_by_side(table: str, *runs: Run) -> pd.DataFrame:
    parts = [run.rows(table) for run in dict.fromkeys(runs)]
    return pd.concat([part for part in parts if len(part)] or parts[:1], ignore_index=True)


def tile(title: str, value: str, *details: str) -> str:
    """One headline figure as HTML. A figure that is not there yet shows as dots."""
    below = "".join(f"<div {_FAINT}>{escape(detail)}</div>" for detail in details if detail)
    box = "flex:1 1 104px;padding:7px 10px;border-radius:6px;background:rgba(128,128,128,.12);overflow-wrap:anywhere"
    number = f'<b style="font-size:21px;font-weight:600;line-height:1.35">{escape(value or "…")}</b>'
    return f'<div class="bf16lab-tile" style="{box}"><div {_FAINT}>{escape(title)}</div>{number}{below}</div>'


def tiles(*each: str) -> str:
    return f'<div style="display:flex;flex-wrap:wrap;gap:6px;min-height:88px">{"".join(each)}</div>'


def percent(error: float) -> str:
    if math.isnan(error):
        return ""
    return "not finite" if math.isinf(error) else f"{figure(100 * error, 2)}%"


def verdict(run: Run, other: Run) -> str:
    """Speed, error, memory and the hardware, each beside those of the other run."""
    trial, row, workload = run.trial, run.row, run.study.workload
    precision, plain = trial.recipe.precision, other == run.baseline
    who = other.name if plain else "other"

    def theirs(text: str) -> str:
        return f"{who}: {text}" if text and other != run else ""

    paired = figure(statistics.median(trial.baseline_ms)) if trial.baseline_ms else ""
    times = f"{figure(row['median_ms'])}{paired and ' vs '}{paired} ms"
    other_speed = f"{other.row['speedup']:.2f}x, {figure(other.row['median_ms'])} ms"
    bounds = interval(row["speedup_low"], row["speedup_high"])
    if len(trial.samples_ms) >= LEAST_ROUNDS:
        bounds = f"95%: {bounds}"
    each = [
        tile(
            "Speedup",
            f"{row['speedup']:.2f}x",
            bounds if paired else "the baseline",
            times,
            "" if plain else theirs(other_speed),
        )
    ]
    errors = {"Output error": "error"} | ({"Gradient error": "gradient_error"} if trial.gradients else {})
    for title, field in errors.items():
        own = percent(getattr(trial, field))
        others = percent(getattr(other.trial, field)) + other.on_part(other.trial.error_samples)
        caveat = workload.caveat_for(trial.error_samples)
        basis = f"on {caveat}" if caveat else "relative L2, to FP32"
        each.append(tile(title, own, basis, "" if plain else theirs(others)))
    if workload.metric and not math.isnan(run.baseline.trial.task_metric):
        same = other.study.workload.metric == workload.metric
        own, others = (figure(one.trial.task_metric, 4) for one in (run, other))
        others += other.on_part(other.trial.metric_samples)
        part = run.on_part(trial.metric_samples).strip()
        each.append(tile(workload.metric.capitalize(), own, part, theirs(others) if same else ""))
    own, others = (figure(one.trial.peak_mb) for one in (run, other))
    each.append(tile("Peak memory", own and f"{own} MB", theirs(others and f"{others} MB")))
    shown = "bf16" if precision == "fp32" else precision
    support = run.study.machine.support(shown, workload.device)
    mark = "✓" if support == "native" else "⚠"
    each.append(
        tile(f"{mark} {shown.upper()} hardware", support, run.study.machine.device(workload.device).name)
    )
    return tiles(*each)
