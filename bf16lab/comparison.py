"""Plan the trials of a comparison and gather their results into a study."""

import threading
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

import torch

from bf16lab.messages import unknown
from bf16lab.progress import Progress, reporting
from bf16lab.recipe import BEST_BF16, BEST_FP32, PASS_NAMES, Recipe, as_recipes
from bf16lab.runner import Session, Settings, TrialError
from bf16lab.study import Study, Subject, Trial
from bf16lab.study.ladder import STANDARD_LADDER, TRAINING_LADDER
from bf16lab.turns import CancelledError
from bf16lab.workloads import Workload

#: The optional tables, and the request that measures each. Memory and conversions come with the operators.
TABLES = {"ops": "ops", "conversions": "ops", "errors": "errors"}
_DOING = {"speed": "timing", "task_metric": "scoring", "ops": "profiling", "errors": "checking the layers of"}


def compare(
    workload: Workload,
    recipes: Iterable[Recipe] | Recipe | None = None,
    *,
    task: str = "inference",
    baseline: Recipe = Recipe(),  # noqa: B008
    tables: Iterable[str] = tuple(TABLES),
    device: str | torch.device | None = None,
    threads: int | None = None,
    isa: str | None = None,
    time_limit: float = 20.0,
    timeout: float = Settings.timeout,
    progress: Progress | bool = True,
    cancel: threading.Event | None = None,
    on_update: Callable[[Study], None] | None = None,
) -> Study:
    """Measure each recipe against the baseline, in a worker process. With no recipes, the standard ladder.

    `task` is "inference", for one call, or "training", for one whole step.
    A recipe that fails, crashes or is cancelled is a row with its reason. `time_limit` is the most seconds
    spent timing one recipe; `isa` caps the CPU's instruction set. `on_update` gets the study so far after
    each stage, speed first. docs/study.md has the details.
    """
    ladder = TRAINING_LADDER if task == "training" else STANDARD_LADDER
    chosen = list(ladder) if recipes is None else as_recipes(recipes)
    requests = {_request_for(table) for table in ([tables] if isinstance(tables, str) else tables)}
    if not time_limit > 0:
        raise ValueError(f"time_limit must be a positive number of seconds, not {time_limit!r}.")
    stages = [stage for stage in _DOING if stage in ("speed", "task_metric", *requests)]
    settings = Settings(device, threads, isa and isa.upper(), timeout, task)
    with reporting(progress) as report, Session(workload, settings, cancel) as session:
        report(0.0, f"loading {workload.name}")
        study = start_study(session, as_recipes(baseline)[0])
        trials = [*study.trials, *(Trial(recipe=recipe) for recipe in chosen)]
        # The baseline's tables follow the first recipe's speed, which is what a user waits for.
        steps = [(index, stage) for index in range(len(trials)) for stage in stages]
        steps.sort(key=lambda step: step not in ((0, "speed"), (1, "speed")))
        reached = 1
        for done, (index, stage) in enumerate(steps):
            trial = trials[index]
            if trial.status == "failed" or (stage == "errors" and trial.recipe == Recipe()):
                continue
            report(done / len(steps), f"{_DOING[stage]} {trial.recipe.label}")
            # The baseline is timed beside each recipe, so it needs rounds of its own only when alone.
            limit = time_limit if index else None if chosen else min(time_limit, 1.0)
            try:
                trials[index] = advance(session, trial, stage, baseline, limit)
            except KeyboardInterrupt as interrupt:
                interrupt.study = study  # type: ignore[attr-defined]
                interrupt.add_note("The finished trials are in `sys.last_value.study`.")
                raise
            if trials[0].status == "failed" and not session.cancel.is_set():
                raise TrialError(f"The baseline failed. {trials[0].notes[0]}")
            reached = max(reached, index + 1)
            study = replace(study, trials=trials[:reached])
            if on_update is not None:
                on_update(study)
    return study


def start_study(session: Session, baseline: Recipe) -> Study:
    """Load the workload, which raises the model's own error if it does not run, and describe the machine."""
    workload = session.workload
    facts = session.request("describe")
    subject = Subject(
        name=workload.name,
        inputs=workload.inputs,
        device=facts["device"],
        random_weights=workload.random_weights,
        random_inputs=workload.random_inputs,
        task=session.settings.task,
        metric=workload.metric_name,
        noise=facts["noise"],
        notes=[*facts["notes"], *session.notes],
    )
    return Study(subject, session.request("machine"), [Trial(recipe=baseline)])


def advance(session: Session, trial: Trial, stage: str, baseline: Recipe, time_limit: float | None) -> Trial:
    """`trial` with one more stage measured. A later stage that fails leaves the speed standing."""
    arguments = (baseline, time_limit) if stage == "speed" else ()
    try:
        result = session.request(stage, trial.recipe, *arguments)
    except (TrialError, CancelledError) as error:
        reason = "Cancelled." if isinstance(error, CancelledError) else str(error)
        if stage == "speed":
            return replace(trial, status="failed", notes=[reason])
        result = {"notes": [reason if reason == "Cancelled." else f"No {stage}: {reason}"]}
    notes = list(dict.fromkeys([*trial.notes, *result.pop("notes", [])]))
    return replace(trial, notes=notes, **result)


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


def _request_for(table: str) -> str:
    if table not in TABLES:
        raise unknown("table", table, TABLES)
    return TABLES[table]
