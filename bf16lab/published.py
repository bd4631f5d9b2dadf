"""Intel's published BF16 experiment, on this machine: single-instance training and multi-instance inference."""

import math
import os
import threading
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from itertools import product
from typing import Any, NamedTuple

import pandas as pd

from bf16lab.core import bundle
from bf16lab.core.display import Card, Displayed
from bf16lab.core.errors import CancelledError, TooLargeError, TrialError, WorkerKilledError
from bf16lab.core.messages import counted, explain, figure, interval, unknown
from bf16lab.core.progress import Progress, reporting
from bf16lab.core.recipe import BEST_BF16, BEST_FP32, TRAINING_BF16, Recipe
from bf16lab.experiments.comparison import compare
from bf16lab.experiments.study import Study
from bf16lab.hardware.topology import Topology
from bf16lab.measure.timing import LEAST_ROUNDS
from bf16lab.runner import stop_worker
from bf16lab.tasks import INFERENCE, TRAINING
from bf16lab.workloads import load_workload

#: Each published model, with the small one that stands in for it: a sample, its training batch and its options.
MODELS: dict[str, tuple[str, int, dict[str, Any]]] = {
    "dlrm": ("dlrm", 256, {"table_rows": 2000}),
    "bert-large": ("bert-small", 2, {"length": 32}),
    "resnext101": ("resnet18", 1, {}),
}
_DATA = {"dlrm": "Criteo Terabyte", "bert-large": "WikiText-2", "resnext101": "ILSVRC-2012"}


class _Method(NamedTuple):
    """How one task of the experiment is measured."""

    recipes: list[Recipe]
    #: The default time limit at full size.
    seconds: float
    #: The options of `compare` that divide the cores.
    cores: Callable[[Topology], dict[str, int]]


_METHODS = {
    TRAINING.name: _Method([TRAINING_BF16], 60.0, lambda cpu: {"threads": len(cpu.place(1)[0])}),
    INFERENCE.name: _Method([BEST_FP32, BEST_BF16], 20.0, lambda cpu: {"instances": cpu.cores}),
}
_COLUMNS = (
    "task workload batch instances threads status fp32_per_s bf16_per_s speedup speedup_low speedup_high "
    "over_best_fp32 error published_low published_high notes"
)


def published_figures() -> pd.DataFrame:
    """Read the figures that Intel published.

    Returns:
        A row for each task: the range of speedups over the three models, the cores and instances, and each known
        batch size.
    """
    return pd.read_csv(bundle.ROOT / "data/published.csv", index_col="task")


@dataclass(frozen=True, repr=False, eq=False)
class Reproduction(Displayed):
    """The result of `reproduce`."""

    #: By (task, workload): the study, or why there is none.
    studies: dict[tuple[str, str], Study | str]
    #: Each way in which this run differs from the published one.
    departures: list[str]

    @property
    def summary(self) -> pd.DataFrame:
        """A row for each task and model: the measured rates and speedup, and the published range."""
        rows, published = [], published_figures()
        for (task, name), study in self.studies.items():
            row = {"task": task, "workload": name, "status": "failed", "notes": study}
            row |= {f"published_{end}": published[end][task] for end in ("low", "high")}
            rows.append(row | (_measured(study) if isinstance(study, Study) else {}))
        return pd.DataFrame(rows, columns=_COLUMNS.split())

    def plot(self) -> Any:
        """Return a figure of each measured speedup over the published range."""
        from bf16lab import plots  # Here, so that a run in a script does not load plotly.

        return plots.beside_published(self.summary)

    def _card(self) -> Card:
        rates = "FP32 /s", "BF16 /s"
        rows = [["task", "workload", "batch", "instances", *rates, "speedup", "published", "over best FP32"]]
        notes = list(self.departures)
        for row in list[Any](self.summary.itertuples()):
            if row.status == "failed":
                notes.append(f"The {row.task} of {row.workload} failed: {row.notes}")
                continue
            if (rounds := len(self.studies[row.task, row.workload].trials[-1].samples_ms)) < LEAST_ROUNDS:  # type: ignore[union-attr]
                notes.append(f"The {row.task} of {row.workload} had {counted(rounds, 'timed round')} only.")
            speedup = f"{row.speedup:.2f}x ({interval(row.speedup_low, row.speedup_high)})"
            fair = "" if math.isnan(row.over_best_fp32) else f"{row.over_best_fp32:.2f}x"
            counts = (
                f"{row.batch:.0f}",
                f"{row.instances:.0f}",
                *map(figure, (row.fp32_per_s, row.bf16_per_s)),
            )
            published = f"{row.published_low:.2f} to {row.published_high:.2f}"
            rows.append([row.task, row.workload, *counts, speedup, published, fair])
        return Card("BF16 over FP32 eager, in samples a second", rows, notes=notes)

    def __repr__(self) -> str:
        return replace(self._card(), title="").as_text()


def _measured(study: Study) -> dict[Any, Any]:
    own = study.summary.iloc[-1]
    batch, instances = study.workload.batch or 1, len(study.workload.placement) or 1
    rate = study.workload.samples_per_s(own["median_ms"])
    fair = study.summary.set_index("recipe")["speedup"].get(BEST_FP32.label, math.nan)
    setting = {"batch": batch, "instances": instances, "threads": study.machine.threads}
    rates = {"fp32_per_s": rate / own["speedup"], "bf16_per_s": rate, "over_best_fp32": own["speedup"] / fair}
    return {**own.to_dict(), **setting, **rates}


def reproduce(
    models: Iterable[str] | str = tuple(MODELS),
    tasks: Iterable[str] | str = tuple(_METHODS),
    *,
    full_size: bool = True,
    data: Mapping[str, str | os.PathLike[str]] | None = None,
    time_limit: float | None = None,
    progress: Progress | bool = True,
    cancel: threading.Event | None = None,
) -> Reproduction:
    """Run Intel's published BF16 experiment on this machine.

    It trains in one instance on one NUMA node's cores, and serves with an instance on each core. Batches are the
    published ones, or smaller ones that fit.

    Args:
        models: Which of "dlrm", "bert-large" and "resnext101" to run.
        tasks: Which of "training" and "inference" to run.
        full_size: With False, small models stand in, and it takes about a minute.
        data: The path of real inputs for each model that has some.
        time_limit: The most seconds spent timing one recipe. By default 60 for training and 20 for inference, or 1
            for the small models.
        progress: Whether to show a bar, or a function of the share that is done and of what is running.
        cancel: Set it from another thread to stop early and keep what is finished.

    Returns:
        The studies beside the published figures, and each way in which this run departs from the published one.
    """
    models, tasks = ([given] if isinstance(given, str) else list(given) for given in (models, tasks))
    for what, names, known in [("model", [*models, *(data or {})], MODELS), ("task", tasks, _METHODS)]:
        for name in set(names) - set(known):  # type: ignore[call-overload]
            raise unknown(what, name, list(known))  # type: ignore[call-overload]
    topology, published, cancel = Topology.here(), published_figures(), cancel or threading.Event()
    result, runs = Reproduction({}, []), list(product(tasks, models))
    with reporting(progress) as report:

        def show(index: int, done: float, text: str) -> None:
            report((index + done) / len(runs), f"{runs[index][1]}: {text}")

        for index, (task, model) in enumerate(runs):
            wanted, method = published[model][task], _METHODS[task]
            name, batch, options = model, 1 if math.isnan(wanted) else int(wanted), dict[str, Any]()
            if not full_size:
                name, small, options = MODELS[model]
                batch = min(batch, small)
            load = partial(load_workload, name, data=(data or {}).get(model), batches=1, **options)
            limit = time_limit or (method.seconds if full_size else 1.0)
            settings = {
                "task": task,
                "time_limit": limit,
                "progress": partial(show, index),
                **method.cores(topology),
            }
            if full_size:
                stop_worker()  # The last model's memory is needed for this one.
            try:
                outcome = _compare_largest_fitting(batch, load, method.recipes, cancel=cancel, **settings)
            except CancelledError:
                break
            result = replace(result, studies=result.studies | {(task, name): outcome})
            result.departures.extend(_departures(task, model, outcome, full_size=full_size))
    return replace(result, departures=list(dict.fromkeys(result.departures)))


def _compare_largest_fitting(batch: int, load: Any, recipes: list[Recipe], **options: Any) -> Study | str:
    """The study at this batch size or, where memory is short, at a smaller one."""
    try:
        return compare(load(batch=batch), recipes, tables=(), **options)
    except TooLargeError as error:
        smaller, reason = error.fits, explain(error)
    except WorkerKilledError as error:
        smaller, reason = batch // 2, explain(error)
    except TrialError as error:
        return explain(error)
    return _compare_largest_fitting(smaller, load, recipes, **options) if 0 < smaller < batch else reason


def _departures(task: str, model: str, study: Study | str, *, full_size: bool) -> list[str]:
    if isinstance(study, str):
        return []
    published, workload, machine = published_figures().loc[task], study.workload, study.machine
    wanted: Any = published[model]
    cores = counted(machine.threads * (len(workload.placement) or 1), "core")
    found = [
        f"The CPU is {machine.device().name}, with {machine.support('bf16')} BF16, and not a Xeon 8380H.",
        f"Both sides are bf16lab on torch {machine.versions['torch']}, and not IPEX 1.1.",
        "The weights are random, which does not change the speed.",
        f"{task.capitalize()} uses {cores}, and not {published['cores']:.0f}.",
    ]
    if not full_size:
        return [*found, "Small models and batches stand in for the published ones."]
    if workload.random_inputs:
        found.append(f"The inputs of {model} are random, and not {_DATA[model]}.")
    if model != "resnext101":
        found.append("DLRM's tables have 100,000 rows each." if model == "dlrm" else "BERT reads 128 tokens.")
    if math.isnan(wanted):
        found.append(f"No batch is published for the {task} of {model}. It is {workload.batch} here.")
    elif workload.batch != wanted:
        found.append(
            f"The {task} of {model} uses batch {workload.batch}, since {wanted:.0f} does not fit in memory."
        )
    return found
