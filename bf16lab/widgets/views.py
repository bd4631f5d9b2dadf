"""What the dashboard shows for one recipe of a study: the verdict, and the figures of each view."""

import statistics
from collections.abc import Callable
from html import escape
from typing import Any

import pandas as pd

from bf16lab import plots
from bf16lab.messages import bullets, figure
from bf16lab.plots.style import Figure
from bf16lab.study import Study
from bf16lab.study.display import heading
from bf16lab.widgets.parts import problem


def _tile(title: str, value: str, detail: str) -> str:
    top, bottom = (f'<span class="bf16lab-caption">{escape(text)}</span>' for text in (title, detail))
    return f'<div class="bf16lab-tile">{top}<b>{escape(value or "…")}</b>{bottom}</div>'


def verdict(study: Study, label: str) -> str:
    rows: Any = study.summary.set_index("recipe")
    row, baseline, workload = rows.loc[label], rows.iloc[0], study.workload
    trial = study.trials[study.labels.index(label)]
    if trial.status == "failed":
        return problem(f"{label} failed. {' '.join(trial.notes)}")
    precision = trial.recipe.precision
    interval = f"{row['speedup_low']:.2f} to {row['speedup_high']:.2f}"
    paired = statistics.median(trial.baseline_ms or [baseline["median_ms"]])
    times = f"{figure(row['median_ms'])} ms against {figure(paired)}"
    tiles = [
        _tile("speedup", f"{row['speedup']:.2f}x", f"{interval}; {times}"),
        _tile(
            "relative error",
            figure(trial.error, 2),
            f"on {workload.caveat}" if workload.caveat else "against FP32",
        ),
        _tile("peak memory, MB", figure(trial.peak_mb), f"FP32: {figure(baseline['peak_mb'])}"),
        _tile(
            f"{precision.upper()} on this device",
            study.machine.support(precision, workload.device),
            heading(study),
        ),
    ]
    if workload.metric and not pd.isna(baseline["task_metric"]):
        tiles.insert(
            2,
            _tile(
                workload.metric, figure(trial.task_metric, 4), f"FP32: {figure(baseline['task_metric'], 4)}"
            ),
        )
    return f'<div class="bf16lab-tiles">{"".join(tiles)}</div>'


def remarks(study: Study, label: str) -> str:
    trial = study.trials[study.labels.index(label)]
    notes = bullets([*study.workload.notes, *trial.notes], faint=True)
    return f"{bullets(study.findings)}{notes}<pre>{escape(trial.recipe.code)}</pre>"


def _beside_baseline(study: Study, label: str) -> pd.DataFrame:
    return study.ops[study.ops["recipe"].isin([study.labels[0], label])]


def _speed(study: Study, label: str) -> list[Figure]:
    steps = [plots.waterfall(study.waterfall)] if len(study.waterfall) else []
    return [plots.speedup(study.summary), *steps]


def _ops(study: Study, label: str) -> list[Figure]:
    return [plots.op_time(_beside_baseline(study, label), by) for by in ("kind", "module")]


def _tree(study: Study, label: str) -> list[Figure]:
    pair = _beside_baseline(study, label)
    return [plots.icicle(pair, label), plots.roofline(pair, study.machine, study.workload.device)]


def _conversions(study: Study, label: str) -> list[Figure]:
    return [plots.conversions(study.conversions, name) for name in dict.fromkeys([label, study.labels[0]])]


def _error(study: Study, label: str) -> list[Figure]:
    rows = study.errors[study.errors["recipe"] == label]
    return [plots.error_by_depth(rows), plots.exponents(rows)]


VIEWS: dict[str, Callable[[Study, str], list[Figure]]] = {
    "Speedup": _speed,
    "Op time": _ops,
    "Modules": _tree,
    "Conversions": _conversions,
    "Error": _error,
}
