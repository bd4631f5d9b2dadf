"""DataFrames from trials. docs/study.md describes each column."""

import math
import statistics
from collections import defaultdict
from collections.abc import Mapping

import pandas as pd

from bf16lab.measure.step import total_error
from bf16lab.measure.timing import Speedup, speedup
from bf16lab.study.records import Rows, Trial, WorkloadInfo, coverage
from bf16lab.tasks import get_task

Trials = Mapping[str, Trial]

COLUMNS = {
    "ops": "module op phase kind shapes dtype calls self_ms flops bytes covers",
    "conversions": "module kind tensor source target source_tag target_tag count bytes ms phase",
    "gradients": "module parameter norm distance nonzero flushed nonfinite",
    "errors": "module call local_error accumulated_error max_abs overflow underflow nonfinite first_nonfinite "
    "dtype fused_with exponents",
    "outputs": "output relative centred max_abs cosine kl top1 ranks nonfinite",
}


def summary(trials: Trials, workload: WorkloadInfo) -> pd.DataFrame:
    rows, task = [], get_task(workload.task)
    for index, (label, trial) in enumerate(trials.items()):
        times, ratio = trial.samples_ms, Speedup(math.nan, math.nan, math.nan)
        if index == 0:
            times = [*times, *(ms for other in trials.values() for ms in other.baseline_ms)]
            ratio = Speedup(1.0, 1.0, 1.0)
        elif times:
            ratio = speedup(trial.baseline_ms, times)
        notes = [*trial.notes, *(workload.notes if index == 0 else [])]
        if workload.caveat and trial.status == "ok":
            notes.append(f"Error is on {workload.caveat}.")
        notes += coverage_notes(trial, workload)
        rows.append(
            {
                "recipe": label,
                "status": trial.status,
                "median_ms": statistics.median(times) if times else math.nan,
                **dict(zip(("speedup", "speedup_low", "speedup_high"), ratio, strict=True)),
                **{
                    name: float(getattr(trial, name))
                    for name in ("error", "task_metric", "setup_s", "peak_mb")
                },
                "samples": trial.error_samples or math.nan,
                **(_serving(trials, index, workload, times) if workload.placement else {}),
                **{f"{phase}_ms": trial.phases_ms.get(phase, math.nan) for phase in task.phases},
                **{column.name: column.read(trial) for column in task.columns},
                "notes": " ".join(notes),
            }
        )
    return pd.DataFrame(rows)


def coverage_notes(trial: Trial, workload: WorkloadInfo) -> list[str]:
    """A sentence for each figure that rests on only part of the data."""
    several = any(column.is_error for column in get_task(workload.task).columns)
    errors = "The errors are" if several else "The error is"
    counts = {errors: trial.error_samples, f"The {workload.metric} is": trial.metric_samples}
    parts = {words: coverage(count, workload.samples) for words, count in counts.items()}
    return [f"{words} on {part}." for words, part in parts.items() if part]


def _serving(trials: Trials, index: int, workload: WorkloadInfo, times: list[float]) -> dict[str, float]:
    """A trial's throughput, latency and memory. The baseline's are medians of its runs beside each recipe."""
    every = list(trials.values())
    runs = [every[index].serving] if index else [trial.baseline_serving for trial in every]
    columns = {name: [run[name] for run in runs if run] for name in ("p50_ms", "p99_ms", "memory_mb")}
    rates = list(map(workload.samples_per_s, times))
    return {
        name: statistics.median(found or [math.nan])
        for name, found in {"samples_per_s": rates, **columns}.items()
    }


def stacked(trials: Trials, table: str) -> pd.DataFrame:
    rows = [{"recipe": label, **row} for label, trial in trials.items() for row in getattr(trial, table)]
    return pd.DataFrame(rows, columns=["recipe", *COLUMNS[table].split()])


def ops(trials: Trials) -> pd.DataFrame:
    table = stacked(trials, "ops")
    table["covers"] = table["covers"].map(tuple)
    rate = table["flops"].astype(float) / table["self_ms"].astype(float) / 1e6
    table.insert(len(table.columns) - 1, "gflops", rate.where(table["flops"] > 0))
    return table


def conversions(trials: Trials) -> pd.DataFrame:
    table = stacked(trials, "conversions")
    before, after = (table[end].astype(str).str.endswith("channels_last") for end in ("source", "target"))
    activation = table["tensor"] == "activation"
    table["channels_last"] = ""
    table.loc[activation & before & ~after, "channels_last"] = "leaves"
    table.loc[activation & after & ~before, "channels_last"] = "enters"
    return table


def gradients(trials: Trials) -> pd.DataFrame:
    table = stacked(trials, "gradients")
    table.insert(3, "error", [total_error([row]) for trial in trials.values() for row in trial.gradients])
    return table


def errors(trials: Trials) -> pd.DataFrame:
    """The errors by layer. In training, each row also has that of the module's own gradients."""
    table = stacked(trials, "errors")
    own: dict[tuple[str, str], Rows] = defaultdict(list)
    for label, trial in trials.items():
        for row in trial.gradients:
            own[label, row["module"]].append(row)
    if own:
        keys = zip(table["recipe"], table["module"], strict=True)
        table["gradient_error"] = [total_error(own[key]) if key in own else math.nan for key in keys]
    return table


def on_example(table: pd.DataFrame, workload: WorkloadInfo) -> pd.DataFrame:
    """A table that was measured on the example alone, with its caveat."""
    return table.assign(caveat=workload.caveat_for(workload.batch))


def outputs(trials: Trials, workload: WorkloadInfo) -> pd.DataFrame:
    caveats = [workload.caveat_for(trial.error_samples) for trial in trials.values() for _ in trial.outputs]
    return stacked(trials, "outputs").assign(caveat=pd.Series(caveats, dtype=str))


def passes(trials: Trials) -> pd.DataFrame:
    rows = []
    for label, trial in trials.items():
        rows += [(label, module, name, "") for name, module in trial.passes]
        rows += [(label, module, "", reason) for module, reason in trial.left]
    return pd.DataFrame(rows, columns=["recipe", "module", "fired", "left"])


def line_up(table: pd.DataFrame, recipes: list[str], by: str) -> pd.DataFrame:
    """Milliseconds of `ops` with a column for each recipe.

    By module, those that one fused operator replaced in any of the recipes share a row in all of them.
    """
    table = table[table["recipe"].isin(recipes)]
    keys = table["kind"] if by == "kind" else table["module"].map(fusion_groups(table))
    wide = table.assign(key=keys).pivot_table(
        "self_ms", "key", "recipe", aggfunc="sum", fill_value=0.0, sort=False
    )
    return wide.reindex(columns=recipes, fill_value=0.0).rename_axis(index=by, columns=None)


def fusion_groups(table: pd.DataFrame) -> dict[str, str]:
    """The row of `line_up` for each module."""
    members: dict[str, list[str]] = {module: [module] for module in table["module"]}
    fused = table[table["covers"].map(bool).astype(bool)]
    readers: dict[str, set[str]] = {}
    for module, covers in zip(fused["module"], fused["covers"], strict=True):
        for covered in covers:
            readers.setdefault(covered, set()).add(module)
    owners = {covered: next(iter(modules)) for covered, modules in readers.items() if len(modules) == 1}
    # A module shared by several fusions, or with other real work of its own, keeps its row.
    working = table[table["recipe"].isin(set(fused["recipe"])) & ~table["kind"].isin(["view", "conversion"])]
    busy = set(working["module"])
    for covered, owner in owners.items():
        if covered not in busy and covered != owner and covered in members and owner in members:
            members[owner] += members.pop(covered)
    names = {}
    for owner, group in members.items():
        parent = owner.rpartition(".")[0]
        short = ["own code" if m == parent else m.removeprefix(f"{parent}.") for m in group[1:]]
        shown = short if len(short) <= 3 else [f"{len(short)} more"]
        names.update(dict.fromkeys(group, " + ".join([owner or "(model)", *shown])))
    return names
