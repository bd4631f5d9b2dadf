"""The heading, table and notes that a study shows of itself."""

import math
from typing import Any

from bf16lab.core.display import Card, filled_columns
from bf16lab.core.messages import counted, figure, interval
from bf16lab.study.findings import findings
from bf16lab.study.measurements import Measurements
from bf16lab.study.tables import coverage_notes

_SERVING = {"samples_per_s": "samples/s", "p50_ms": "p50 ms", "p99_ms": "p99 ms", "memory_mb": "MB in all"}


def _heading(study: Measurements) -> str:
    workload, machine = study.workload, study.machine
    cap = f", capped at {machine.isa_cap}" if machine.isa_cap else ""
    device = machine.device(workload.device).name
    doing = f"{study.task.title} " if study.task.title else ""
    threads = counted(machine.threads, "thread")
    each = f"{counted(len(workload.placement), 'instance')} of " if workload.placement else ""
    return f"{doing}{workload.name} ({workload.inputs}) on {device}, {each}{threads}{cap}"


def _cells(study: Measurements) -> list[list[str]]:
    workload, own = study.workload, study.task.columns
    error = f"error ({workload.caveat})" if workload.caveat else "error"
    errors = [error, *(column.name.replace("_", " ") for column in own), workload.metric or ""]
    table = [["recipe", "ms", "speedup", "interval", *errors, "set-up s", "peak MB", *_SERVING.values()]]
    row: Any
    for index, row in enumerate(study.summary.itertuples()):
        timed = not math.isnan(row.speedup)
        table.append(
            [
                row.recipe,
                figure(row.median_ms) if row.status == "ok" else "failed",
                f"{row.speedup:.2f}x" if timed else "",
                interval(row.speedup_low, row.speedup_high) if timed and index else "",
                figure(row.error, 2),
                *(figure(getattr(row, column.name), column.digits) for column in own),
                figure(row.task_metric, 4),
                figure(row.setup_s, 2),
                figure(row.peak_mb),
                *(figure(getattr(row, name, math.nan)) for name in _SERVING),
            ]
        )
    return filled_columns(table)


def _notes(study: Measurements) -> list[str]:
    """Each note once, with the recipes that it is about."""
    labels: dict[str, list[str]] = {}
    for label, trial in zip(study.labels, study.trials, strict=True):
        for note in [*trial.notes, *coverage_notes(trial, study.workload)]:
            labels.setdefault(note, []).append(label)
    about = {
        note: "; ".join(names) if len(names) < 4 else f"{len(names)} recipes"
        for note, names in labels.items()
    }
    return [*study.workload.notes, *(f"{names}: {note}" for note, names in about.items())]


def card(study: Measurements) -> Card:
    return Card(_heading(study), _cells(study), findings(study), _notes(study))
