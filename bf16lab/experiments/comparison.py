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
    """Measure the speed and error of recipes against a baseline, in a worker process.

    Args:
        workload: A `Workload`, or a name for `load_workload`.
        recipes: One recipe or several. By default, the task's standard ladder.
        task: "inference" times one call, and "training" one whole step.
        baseline: The recipe that each other one is timed beside.
        tables: Which of "ops", "conversions" and "errors" to measure as well. None of them is quickest.
        device: "cpu" or a CUDA device. By default, where the model is.
        threads: CPU threads for one call. By default, as many as torch uses here.
        instances: The number of pinned processes that make calls at once.
        isa: Caps the CPU's instruction set: "AVX2", "AVX512_CORE" or "AVX512_CORE_BF16".
        executor: A `concurrent.futures.Executor` or a Dask client, to run the whole comparison on one of its hosts.
        time_limit: The most seconds spent timing one recipe.
        score_limit: The most seconds spent scoring one recipe on all batches.
        timeout: The seconds without an answer after which the worker is stopped.
        progress: Whether to show a bar, or a function of the share that is done and of what is running.
        cancel: Set it from another thread to stop early and keep what is finished.
        on_update: Called with the study so far after each stage, speed first.

    Returns:
        The study. A recipe that fails, crashes or is cancelled is a row with its reason.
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

    Args:
        workload: The model and its inputs.
        recipe: A recipe with fusion="graph". By default fused BF16, or fused FP32 where BF16 is not native.
        **options: Passed to `compare`.

    Returns:
        A study with `recipe` as its baseline. A speedup of 0.8 for "skip=NAME" says that the pass is worth 1.25x.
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
