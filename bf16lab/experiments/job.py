"""One comparison as a plain value, which runs where it is asked to."""

import threading
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any

from bf16lab.core.errors import CancelledError, TrialError
from bf16lab.core.messages import brief, unknown
from bf16lab.core.progress import Progress, reporting
from bf16lab.core.recipe import Recipe, as_recipes
from bf16lab.experiments.study import Study
from bf16lab.runner import Session, Settings
from bf16lab.study import Trial, WorkloadInfo
from bf16lab.tasks.evaluator import Fields
from bf16lab.tasks.requests import (
    Describe,
    MeasureLayerErrors,
    MeasureSpeed,
    ProfileOps,
    Request,
    ScoreBatches,
)
from bf16lab.workloads import Workload, load_workload

#: The optional tables, and the stage that measures each. Memory and conversions come with the operators.
TABLES = {"ops": "ops", "conversions": "ops", "errors": "errors"}
_DOING = {"speed": "timing", "scores": "scoring", "ops": "profiling", "errors": "checking the layers of"}
#: The default for the most seconds spent scoring one recipe on the workload's batches.
SCORE_LIMIT = 120.0


@dataclass(frozen=True)
class Job:
    recipes: tuple[Recipe, ...]
    baseline: Recipe
    stages: tuple[str, ...]
    time_limit: float
    settings: Settings
    #: Another batch size than the workload's own.
    batch: int | None = None
    score_limit: float = SCORE_LIMIT

    @classmethod
    def of(
        cls,
        recipes: Iterable[Recipe] | Recipe,
        *,
        baseline: Recipe = Recipe(),  # noqa: B008
        tables: Iterable[str],
        time_limit: float,
        batch: int | None = None,
        score_limit: float = SCORE_LIMIT,
        **settings: Any,
    ) -> "Job":
        """Make a job from the options of `compare`, which it checks."""
        wanted = {"speed", "scores"}
        for table in [tables] if isinstance(tables, str) else tables:
            if table not in TABLES:
                raise unknown("table", table, TABLES)
            wanted.add(TABLES[table])
        for name, limit in {"time_limit": time_limit, "score_limit": score_limit}.items():
            if not limit > 0:
                raise ValueError(f"{name} must be a positive number of seconds, not {limit!r}.")
        stages = tuple(stage for stage in _DOING if stage in wanted)
        chosen = tuple(as_recipes(recipes))
        return cls(
            chosen, as_recipes(baseline)[0], stages, time_limit, Settings(**settings), batch, score_limit
        )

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
            # The baseline's tables follow the first recipe's speed and scores, which a user waits for.
            steps = [(index, stage) for index in range(len(trials)) for stage in self.stages]
            first = [(0, "speed"), (1, "speed"), (0, "scores"), (1, "scores")]
            steps.sort(key=lambda step: first.index(step) if step in first else len(first))
            reached = 1
            for done, (index, stage) in enumerate(steps):
                trial = trials[index]
                if trial.status == "failed" or (stage == "errors" and trial.recipe == Recipe()):
                    continue
                try:
                    report(done / len(steps), f"{_DOING[stage]} {trial.recipe.label}")
                    trials[index] = measured(session, trial, self._request(stage, trial.recipe, index == 0))
                except (TrialError, CancelledError) as error:
                    if (index, stage) == (0, "speed") and not session.cancel.is_set():
                        raise type(error)(f"The baseline failed. {error}") from error
                    trials[index] = _after_failure(trial, stage, error)
                except KeyboardInterrupt as interrupt:
                    interrupt.study = study  # type: ignore[attr-defined]
                    interrupt.add_note("The finished trials are in `sys.last_value.study`.")
                    raise
                reached = max(reached, index + 1)
                study = replace(study, trials=trials[:reached])
                if on_update is not None:
                    on_update(study)
        return study

    def _request(self, stage: str, recipe: Recipe, is_baseline: bool) -> Request[Fields]:
        if stage == "speed" and is_baseline:
            # It is timed beside each recipe, so it needs rounds of its own only when alone.
            return MeasureSpeed(recipe, recipe, None if self.recipes else min(self.time_limit, 1.0))
        if stage == "speed":
            return MeasureSpeed(recipe, self.baseline, self.time_limit)
        if stage == "scores":  # It must end well before the worker is taken to hang.
            return ScoreBatches(recipe, min(self.score_limit, self.settings.timeout / 2))
        return ProfileOps(recipe) if stage == "ops" else MeasureLayerErrors(recipe)


def start_study(session: Session, baseline: Recipe) -> Study:
    """Load the workload, which raises the model's own error if it does not run, and describe the machine."""
    workload = session.workload
    device, noise, notes, machine = session.request(Describe())
    notes += session.notes
    fp32 = machine.capability("fp32", device)
    if fp32 is not None and fp32.support == "unsupported":
        raise TrialError(f"{fp32.device} is {fp32.evidence}")
    if machine.threads < session.threads:
        notes.append(f"OpenMP's limit allows {machine.threads} of the {session.threads} threads asked for.")
    info = WorkloadInfo(
        name=workload.name,
        inputs=workload.inputs,
        device=device,
        random_weights=workload.random_weights,
        random_inputs=workload.random_inputs,
        task=session.settings.task,
        batch=workload.batch_size,
        samples=workload.samples,
        placement=[list(cpus) for cpus in session.placement],
        metric=workload.metric_name,
        noise=noise,
        notes=notes,
    )
    return Study(info, machine, [Trial(recipe=baseline)])


def measured(session: Session, trial: Trial, request: Request[Fields]) -> Trial:
    """A trial with one more stage measured. Raises TrialError or CancelledError."""
    if reason := session.task.why_refused(trial.recipe):
        raise TrialError(brief(ValueError(reason)))
    return trial.updated(session.request(request))


def _after_failure(trial: Trial, stage: str, error: TrialError | CancelledError) -> Trial:
    """A trial whose stage failed. One after the speed leaves the speed standing."""
    if stage == "speed":
        return trial.failed(error)
    return trial.updated(
        {"notes": [str(error) if isinstance(error, CancelledError) else f"No {stage}: {error}"]}
    )
