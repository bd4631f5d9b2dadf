"""Search for the fastest recipe whose error is within a budget."""

import math
import threading
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from typing import Any

import pandas as pd
import torch

from bf16lab.core.errors import CancelledError, TrialError
from bf16lab.core.messages import listing, unknown
from bf16lab.core.progress import Progress, reporting
from bf16lab.core.recipe import BEST_BF16, BEST_FP32, CHOICES, Recipe
from bf16lab.experiments.job import measured, start_study
from bf16lab.experiments.study import Study
from bf16lab.experiments.tuning.result import Score, Tuning
from bf16lab.metrics import METRICS, Metric
from bf16lab.runner import Session, Settings
from bf16lab.study import Trial
from bf16lab.study.records import coverage
from bf16lab.tasks.requests import MeasureSpeed
from bf16lab.tasks.tuning import CheckBudget, FindCulprits, FindModulesToKeep
from bf16lab.workloads import Workload

_OBSTACLES = {
    "diffuse": "the error is diffuse: no small set of modules accounts for enough of it",
    "own code": "the error arises in the model's own forward, not in a module that could be kept",
    "time": "the time ran out before the search ended",
}


class _Deadline(threading.Event):
    """Set once the user cancels or the time is up."""

    def __init__(self, cancel: threading.Event | None) -> None:
        super().__init__()
        self.cancel, self.at = cancel, math.inf

    @property
    def left(self) -> float:
        return self.at - time.monotonic()

    def is_set(self) -> bool:
        return self.left < 0 or (self.cancel is not None and self.cancel.is_set())


@dataclass
class _Tuner:
    session: Session
    study: Study
    metric: Metric
    budget: float
    deadline: _Deadline
    report: Callable[[str], None]
    trials: dict[Recipe, Trial] = field(default_factory=dict)
    scores: dict[Recipe, Score] = field(default_factory=dict)
    blame: list[dict[str, Any]] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def so_far(self) -> Study:
        return replace(self.study, trials=list(self.trials.values()))

    def speedup(self, recipe: Recipe) -> float:
        return float(self.so_far().summary.set_index("recipe")["speedup"][recipe.label])

    def measure(self, recipe: Recipe) -> bool:
        """Time and score a recipe. True if it meets the budget."""
        self.report(f"measuring {recipe.label}")
        limit = max(0.2, min(3.0, self.deadline.left / 20)) if self.trials else None
        trial = Trial(recipe=recipe)
        try:
            trial = measured(self.session, trial, MeasureSpeed(recipe, Recipe(), limit))
        except (TrialError, CancelledError) as error:
            trial = trial.failed(error)
        self.trials[recipe] = trial
        if self.deadline.is_set():
            raise CancelledError
        if trial.status == "ok":
            try:
                self.check_budget(recipe)
            except TrialError as error:
                if recipe == Recipe():
                    raise
                self.trials[recipe] = trial.failed(error)
        return recipe in self.scores and self.scores[recipe].meets(self.budget)

    def check_budget(self, recipe: Recipe) -> None:
        """Score a recipe on every sample. The FP32 ones leave time for those that follow."""
        share = {Recipe(): 0.2, BEST_FP32: 0.4}.get(recipe, 0.9)
        seconds = min(share * self.deadline.left, self.session.settings.timeout / 2)
        overall, seen, unseen, worst, fields = self.session.request(
            CheckBudget(recipe, self.metric, self.budget, seconds)
        )
        self.trials[recipe] = trial = self.trials[recipe].updated(fields)
        # Plain FP32 is the reference, so it is right on the samples that were not run too.
        part = "" if recipe == Recipe() else coverage(trial.error_samples, self.study.workload.samples)
        self.scores[recipe] = score = Score(overall, seen, unseen, complete=not part, worst_batch=worst)
        if score.undecided(self.budget):
            self.notes.append(
                f"{recipe.label} is within the budget on {part}, but the time ran out before the rest, "
                "so it cannot be the answer. Raise time_limit, or give fewer batches."
            )

    def best(self, precisions: list[str]) -> Recipe | None:
        fit = [
            r for r, score in self.scores.items() if r.precision in precisions and score.meets(self.budget)
        ]
        return max(fit, key=self.speedup, default=None)

    def keep_modules(self, recipe: Recipe) -> None:
        """Look for modules to keep. If unseen batches, or fusion, then miss the budget, aim lower once."""
        kept, more = recipe, list[int]()
        for aim in (0.9 * self.budget, 0.4 * self.budget):
            score = self.scores.get(kept)
            if score is not None and score.undecided(self.budget):
                return
            if score is not None and score.search_error <= aim:  # The usual batches show nothing to keep.
                more.append(score.worst_batch)
                self.notes.append(
                    f"The search under {recipe.label} also saw batch {score.worst_batch}, which errs most."
                )
            self.report(f"finding what {recipe.label} must keep in FP32")
            found = self.session.request(
                FindModulesToKeep(recipe, self.metric, aim, more, 0.7 * self.deadline.left)
            )
            self.blame = self.blame or [{"recipe": recipe.label, **row} for row in found.blame]
            if found.keep is None:
                self.notes.append(f"Under {recipe.label}, {_OBSTACLES[found.obstacle]}.")
                return
            kept = replace(recipe, keep_fp32=found.keep)
            if kept not in self.trials and self.measure(kept):
                self.notes.append(f"{recipe.label} meets the budget with {listing(found.keep)} kept in FP32.")
                return

    def search(self, precisions: list[str]) -> None:
        self.measure(Recipe())
        self.measure(BEST_FP32)
        for precision in (name for name in precisions if name != "fp32"):
            for casting in ("precast",) if precision == "tf32" else ("precast", "full"):
                recipe = replace(BEST_BF16, precision=precision, casting=casting)  # type: ignore[arg-type]
                if self.measure(recipe):
                    continue
                if recipe in self.scores and self.scores[recipe].undecided(self.budget):
                    return
                best = self.best(precisions)
                # Keeping modules costs speed, so a recipe that is not clearly ahead cannot win.
                if best is not None and self.speedup(recipe) <= 1.08 * self.speedup(best):
                    break
                if precision != "tf32":
                    try:
                        self.keep_modules(recipe)
                    except TrialError as error:
                        self.notes.append(f"The search under {recipe.label} failed: {error}")
                if self.best([precision]) is None:
                    break  # A full cast errs more.


def tune(
    workload: Workload,
    metric: Metric = "relative",
    budget: float = 0.01,
    *,
    precisions: Iterable[str] | str | None = None,
    time_limit: float = 120.0,
    device: str | torch.device | None = None,
    threads: int | None = None,
    progress: Progress | bool = True,
    cancel: threading.Event | None = None,
) -> Tuning:
    """Find the fastest recipe whose error against FP32 is within a budget on all of the workload's data.

    Args:
        workload: The model and its data.
        metric: "relative", "centred", "kl", "top1", or a function of (fp32_output, output). Lower is better.
        budget: The most that the metric may be.
        precisions: The precisions to try. FP32 is then the answer only if none qualifies. By default, the native
            ones.
        time_limit: The most seconds for the search, from when the workload is loaded.
        device: "cpu" or a CUDA device. By default, where the model is.
        threads: CPU threads for one call. By default, as many as torch uses here.
        progress: Whether to show a bar, or a function of the share that is done and of what is running.
        cancel: Set it from another thread to stop early and keep what is finished.

    Returns:
        The recipe, with its code and all that was tried.
    """
    name = _metric_name(metric)
    if not (budget >= 0 and time_limit > 0):
        raise ValueError(
            f"budget must be 0 or more and time_limit positive, not {budget!r} and {time_limit!r}."
        )
    wanted = [] if precisions is None else [precisions] if isinstance(precisions, str) else list(precisions)
    for precision in set(wanted) - set(CHOICES["precision"]):
        raise unknown("precision", precision, CHOICES["precision"])
    deadline = _Deadline(cancel)
    with (
        reporting(progress) as report,
        Session(workload, Settings(device, threads), deadline) as session,
    ):
        report(0.0, f"loading {workload.name}")
        study = start_study(session, Recipe())
        deadline.at = time.monotonic() + time_limit
        tuner = _Tuner(
            session,
            study,
            metric,
            budget,
            deadline,
            lambda text: report(1 - deadline.left / time_limit, text),
        )
        if not wanted:
            native = [
                p
                for p in ("bf16", "fp16", "tf32")
                if study.machine.support(p, study.workload.device) == "native"
            ]
            wanted = ["fp32", *native]
            if "bf16" not in native:
                tuner.notes.append(
                    'BF16 is not native here, so it cannot win. precisions="bf16" tunes it anyway.'
                )
        try:
            tuner.search(wanted)
        except CancelledError:
            tuner.notes.append("Stopped early: this is the best of what was checked on all samples by then.")
    best = tuner.best(wanted)
    if best is None:
        tuner.notes.append(
            f"Nothing in {' or '.join(wanted)} was found to meet the budget, so the answer is FP32."
        )
    if len(workload.all_batches) == 1:
        tuner.notes.append(
            "Checked on the example only. Give the workload more batches for a check on unseen inputs."
        )
    tuner.scores.setdefault(Recipe(), Score(0.0, 0.0, math.nan))
    chosen = best or tuner.best(["fp32"]) or Recipe()
    return Tuning(chosen, name, budget, tuner.so_far(), tuner.scores, _ranked(tuner.blame), tuner.notes)


def blame(
    workload: Workload,
    recipe: Recipe = Recipe(precision="bf16"),  # noqa: B008
    metric: Metric = "relative",
    *,
    most: int = 3,
    time_limit: float = 120.0,
    device: str | torch.device | None = None,
    threads: int | None = None,
) -> pd.DataFrame:
    """Rank modules by the model's error when they alone run in low precision.

    Args:
        workload: The model and its data.
        recipe: A recipe in BF16 or FP16.
        metric: "relative", "centred", "kl", "top1", or a function of (fp32_output, output). Lower is better.
        most: The most culprits to look for.
        time_limit: The seconds for the search, which uses as many batches as that allows.
        device: "cpu" or a CUDA device. By default, where the model is.
        threads: CPU threads for one call. By default, as many as torch uses here.

    Returns:
        A row for each module that the search passed through. If none is a `culprit`, the error is diffuse. If not
        all batches were used, `caveat` says how many samples were.
    """
    _metric_name(metric)
    if recipe.precision not in ("bf16", "fp16"):
        raise ValueError(f"blame needs a recipe in bf16 or fp16, not {recipe!r}.")
    with Session(workload, Settings(device, threads)) as session:
        info = start_study(session, Recipe()).workload
        rows, samples = session.request(FindCulprits(recipe, metric, most, time_limit))
    return _ranked([{"recipe": recipe.label, **row} for row in rows]).assign(caveat=info.caveat_for(samples))


def _ranked(rows: list[dict[str, Any]]) -> pd.DataFrame:
    table = pd.DataFrame(rows, columns=["recipe", "module", "error", "share", "culprit"])
    return table.sort_values(["culprit", "error"], ascending=False, ignore_index=True)


def _metric_name(metric: Metric) -> str:
    if callable(metric):
        return getattr(metric, "__name__", "metric").replace("<lambda>", "metric")
    if metric not in METRICS:
        raise unknown("metric", metric, METRICS)
    return metric
