"""The subcommands that measure. Each takes the parsed options and returns what to print and write."""

import json
import runpy
import sys
from argparse import Namespace
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd

import bf16lab
from bf16lab.core.messages import unknown
from bf16lab.experiments.study import Study
from bf16lab.study.files import FORMAT
from bf16lab.study.findings import recommendable
from bf16lab.study.records import coverage
from bf16lab.workloads import Workload, load_workload

_LOADING = "batch data pretrained length table_rows"


@dataclass(frozen=True)
class Answer:
    text: str
    data: dict[str, Any]
    #: Each limit that was missed, as a sentence.
    misses: Sequence[str] = ()
    #: These write files. They run after the printing, so a full disk loses no result.
    writes: Sequence[Callable[[], Path]] = ()


def _given(options: Namespace, names: str) -> dict[str, Any]:
    return {name: value for name in names.split() if (value := getattr(options, name)) is not None}


def _records(table: pd.DataFrame) -> Any:
    """A table's rows for JSON, which has no NaN or infinity: both become null."""
    return json.loads(table.to_json(orient="records", double_precision=15))


def _workload(options: Namespace) -> Workload:
    given = _given(options, _LOADING)
    file, _, function = options.workload.rpartition(":")
    if options.workload.endswith(".py"):
        raise ValueError(f"Name the function that returns the Workload, as in {options.workload}:make.")
    if not file.endswith(".py"):
        return load_workload(options.workload, **given)
    for name in given.keys() - {"batch"}:
        raise ValueError(f"--{name.replace('_', '-')} does not apply to a workload from your own file.")
    path = Path(file).expanduser().resolve(strict=True)
    # The file may import its neighbours, and from the current folder, as it can under `python -m bf16lab`.
    sys.path[:0] = dict.fromkeys([str(path.parent), str(Path.cwd())])
    names = runpy.run_path(str(path))
    if function not in names:
        raise unknown("function", function, [name for name, value in names.items() if callable(value)])
    workload = names[function]() if callable(names[function]) else names[function]
    if not isinstance(workload, Workload):
        kind = type(workload).__name__
        raise TypeError(f"{function} must return a Workload, such as Workload(model, args=(x,)), not {kind}.")
    return workload.with_batch(given["batch"]) if given else workload


def _about(study: Study) -> dict[str, Any]:
    return {"workload": _records(pd.DataFrame([asdict(study.workload)]))[0], "machine": asdict(study.machine)}


def _check_targets(options: Namespace) -> None:
    """Refuse to write a study over anything but a study, or a report over anything but a page."""
    if options.save and options.report and options.save.resolve() == options.report.resolve():
        raise ValueError("--save and --report name the same file.")
    for path, start in ((options.save, f'{{"format":"{FORMAT}"'), (options.report, "<!doctype html>")):
        if path and path.is_file():
            with path.open("rb") as file:
                if file.read(len(start)) not in (b"", start.encode()):
                    raise ValueError(f"{path} holds something else. Delete it, or choose another name.")


def _writes(
    study: Study, options: Namespace, recipe: bf16lab.Recipe | None = None
) -> list[Callable[[], Path]]:
    save, report = partial(study.save, options.save), partial(study.report, options.report, recipe)
    return [write for write in (save, report) if write.args[0]]


def _too_slow(label: str, speedup: float, options: Namespace) -> list[str]:
    least = options.min_speedup
    return [f"{label} runs at {speedup:.2f}x, under {least:g}x."] if least and not speedup >= least else []


def hardware(options: Namespace) -> Answer:
    machine = bf16lab.probe_hardware()
    return Answer(repr(machine), asdict(machine))


def compare(options: Namespace) -> Answer:
    """Run `compare`. The limits hold for each recipe that was named, or else for the fastest of the ladder."""
    _check_targets(options)
    settings = _given(options, "task tables isa time_limit score_limit device threads instances")
    study = bf16lab.compare(_workload(options), options.recipes, **settings)
    judged = study.labels[1:] if options.recipes else list(recommendable(study).index[:1]) or study.labels[1:]
    misses = []
    for row in list[Any](study.summary[study.summary["recipe"].isin(judged)].itertuples()):
        if row.status == "failed":
            misses.append(f"{row.recipe} failed. {row.notes}")
            continue
        part = coverage(int(row.samples), study.workload.samples)
        if options.budget is not None and not row.error <= options.budget:
            misses.append(f"{row.recipe} errs by {row.error:.2g}, over the budget of {options.budget:g}.")
        elif options.budget is not None and part:
            misses.append(f"{row.recipe} was checked against the budget on only {part}.")
        misses += _too_slow(row.recipe, row.speedup, options)
    data = _about(study) | {"summary": _records(study.summary), "findings": study.findings, "missed": misses}
    return Answer(repr(study), data, misses, _writes(study, options))


def tune(options: Namespace) -> Answer:
    _check_targets(options)
    settings = _given(options, "metric budget precisions time_limit device threads")
    best = bf16lab.tune(_workload(options), **settings)
    misses = []
    if any(score.undecided(best.budget) for score in best.scores.values()) and best.missed_budget:
        misses.append(f"The time ran out before the budget of {best.budget:g} was checked on all samples.")
    elif best.missed_budget:
        misses.append(f"No low precision meets the budget of {best.budget:g}.")
    misses += _too_slow(best.recipe.label, best.speedup, options)
    data = _about(best.study) | {
        "recipe": best.recipe.label,
        "code": best.code,
        "metric": best.metric,
        "budget": best.budget,
        "tried": _records(best.tried),
        "notes": best.notes,
        "missed": misses,
    }
    return Answer(repr(best), data, misses, _writes(best.study, options, best.recipe))


def _failures(summary: pd.DataFrame, *names: str) -> list[str]:
    failed = summary[summary["status"] == "failed"].to_dict("records")
    return [f"{', '.join(row[name] for name in names)} failed. {row['notes']}" for row in failed]


def sweep(options: Namespace) -> Answer:
    settings = _given(options, "task isa time_limit score_limit device threads batches save")
    # By name, each batch size gets samples of its own.
    plain = ".py" not in options.workload and not _given(options, _LOADING)
    workload = options.workload if plain else _workload(options)
    instances = "all" if options.instances == [] else options.instances
    result = bf16lab.sweep(workload, options.recipes, instances=instances, **settings)
    misses = _failures(result.summary, "setting", "recipe")
    data = {"summary": _records(result.summary), "findings": result.findings, "missed": misses}
    return Answer(repr(result), data, misses)


def reproduce(options: Namespace) -> Answer:
    result = bf16lab.reproduce(**_given(options, "models tasks full_size time_limit"))
    misses = _failures(result.summary, "task", "workload")
    data = {"summary": _records(result.summary), "departures": result.departures, "missed": misses}
    return Answer(repr(result), data, misses)
