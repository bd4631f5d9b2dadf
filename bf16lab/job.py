"""One comparison as a plain value, which runs where it is asked to."""

import threading
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any

from bf16lab.messages import unknown
from bf16lab.progress import Progress, reporting
from bf16lab.recipe import Recipe, as_recipes
from bf16lab.runner import Session, Settings, TrialError
from bf16lab.study import Study, Subject, Trial
from bf16lab.turns import CancelledError
from bf16lab.workloads import Workload, load_workload

#: The optional tables, and the request that measures each. Memory and conversions come with the operators.
TABLES = {"ops": "ops", "conversions": "ops", "errors": "errors"}
_DOING = {"speed": "timing", "task_metric": "scoring", "ops": "profiling", "errors": "checking the layers of"}


@dataclass(frozen=True)
class Job:
    recipes: tuple[Recipe, ...]
    baseline: Recipe
    stages: tuple[str, ...]
    time_limit: float
    settings: Settings
    #: Another batch size than the workload's own.
    batch: int | None = None

    @classmethod
    def of(
        cls,
        recipes: Iterable[Recipe] | Recipe,
        *,
        baseline: Recipe = Recipe(),  # noqa: B008
        tables: Iterable[str],
        time_limit: float,
        batch: int | None = None,
        **settings: Any,
    ) -> "Job":
        """From `compare`'s options, checked."""
        requests = {"speed", "task_metric"}
        for table in [tables] if isinstance(tables, str) else tables:
            if table not in TABLES:
                raise unknown("table", table, TABLES)
            requests.add(TABLES[table])
        if not time_limit > 0:
            raise ValueError(f"time_limit must be a positive number of seconds, not {time_limit!r}.")
        stages = tuple(stage for stage in _DOING if stage in requests)
        chosen = tuple(as_recipes(recipes))
        return cls(chosen, as_recipes(baseline)[0], stages, time_limit, Settings(**settings), batch)

    def run(
        self,
        workload: Workload | str,
        progress: Progress | bool,
        cancel: threading.Event | None = None,
        on_update: Callable[[Study], None] | None = None,
    ) -> Study:
        if isinstance(workload, str):
            workload = load_workload(workload, batch=self.batch)
        elif self.batch:
            workload = workload.with_batch(self.batch)
        with reporting(progress) as report, Session(workload, self.settings, cancel) as session:
            report(0.0, f"loading {workload.name}")
            study = start_study(session, self.baseline)
            trials = [*study.trials, *(Trial(recipe=recipe) for recipe in self.recipes)]
            # The baseline's tables follow the first recipe's speed, which is what a user waits for.
            steps = [(index, stage) for index in range(len(trials)) for stage in self.stages]
            steps.sort(key=lambda step: step not in ((0, "speed"), (1, "speed")))
            reached = 1
            for done, (index, stage) in enumerate(steps):
                trial = trials[index]
                if trial.status == "failed" or (stage == "errors" and trial.recipe == Recipe()):
                    continue
                # The baseline is timed beside each recipe, so it needs rounds of its own only when alone.
                limit = self.time_limit if index else None if self.recipes else min(self.time_limit, 1.0)
                try:
                    report(done / len(steps), f"{_DOING[stage]} {trial.recipe.label}")
                    trials[index] = advance(session, trial, stage, self.baseline, limit)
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
        batch=workload.batch_size,
        placement=[list(cpus) for cpus in session.placement],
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
