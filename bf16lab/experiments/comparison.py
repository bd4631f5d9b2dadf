"""Compare recipes on a workload, here or on an executor."""

import threading
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

import torch

from bf16lab.core.errors import CancelledError
from bf16lab.core.progress import Progress
from bf16lab.core.recipe import BEST_BF16, BEST_FP32, PASS_NAMES, Recipe
from bf16lab.experiments import executors
from bf16lab.experiments.job import SCORE_LIMIT, TABLES, Job
from bf16lab.experiments.study import Study
from bf16lab.runner import Settings, require_workload
from bf16lab.tasks import get_task
from bf16lab.workloads import Workload


def compare(
    workload: Workload | str,
    recipes: Iterable[Recipe] | Recipe | None = None,
    *,
    task: str = "inference",
    baseline: Recipe = Recipe(),  # noqa: B008
    tables: Iterable[str] = tuple(TABLES),
    device: str | torch.device | None = None,
    threads: int | None = None,
    instances: int | None = None,
    isa: str | None = None,
    executor: Any = None,
    time_limit: float = 20.0,
    score_limit: float = SCORE_LIMIT,
    timeout: float = Settings.timeout,
    progress: Progress | bool = True,
    cancel: threading.Event | None = None,
    on_update: Callable[[Study], None] | None = None,
) -> Study:
    """Measure each recipe against the baseline, in a worker process. With no recipes, the standard ladder.

    `task` is "inference", for one call, or "training", for one whole step. With `instances`, that many pinned
    processes make calls at once. An `executor` runs the whole comparison on one of its hosts.
    A recipe that fails, crashes or is cancelled is a row with its reason. `time_limit` is the most seconds
    spent timing one recipe, and `score_limit` scoring it on all batches. `isa` caps the CPU's instruction set.
    `on_update` gets the study so far after each stage, speed first. docs/study.md has the details.
    """
    job = Job.of(
        get_task(task).ladder if recipes is None else recipes,
        task=task,
        baseline=baseline,
        tables=tables,
        device=device,
        threads=threads,
        instances=instances,
        isa=isa,
        time_limit=time_limit,
        score_limit=score_limit,
        timeout=timeout,
    )
    workload = workload if isinstance(workload, str) else require_workload(workload)
    if executor is None:
        return job.run(workload, progress, cancel, on_update)
    for _, _, outcome in executors.run_all(executor, workload, {0: job}, cancel or threading.Event()):
        if isinstance(outcome, Exception):
            raise outcome
        if on_update is not None:
            on_update(outcome)
        return outcome
    raise CancelledError


def weigh_passes(workload: Workload, recipe: Recipe | None = None, **options: Any) -> Study:
    """Time a graph recipe against itself with each pass that fired turned off in turn.

    A speedup of 0.8 for "skip=NAME" says that the pass is worth 1.25x. `options` go to `compare`.
    """
    options = {"tables": (), **options}
    if recipe is None:
        probe = compare(workload, [], **options)
        recipe = BEST_BF16 if probe.machine.support("bf16", probe.workload.device) == "native" else BEST_FP32
    if recipe.fusion != "graph":
        raise ValueError(f'Only a recipe with fusion="graph" has passes to weigh, not {recipe!r}.')
    fired = set(compare(workload, [], baseline=recipe, **options).passes["fired"])
    variants = [
        replace(recipe, skip_passes=[*recipe.skip_passes, name]) for name in PASS_NAMES if name in fired
    ]
    return compare(workload, variants, baseline=recipe, **options)
