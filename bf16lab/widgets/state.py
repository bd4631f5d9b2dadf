"""The dashboard's state, apart from its widgets: what is wanted, what is running, what has been measured."""

import threading
from collections.abc import Callable
from dataclasses import replace
from itertools import count
from typing import Any

from bf16lab.core.errors import CancelledError
from bf16lab.core.messages import explain
from bf16lab.core.recipe import Recipe
from bf16lab.experiments.comparison import compare
from bf16lab.experiments.convergence import converge
from bf16lab.experiments.study import Study
from bf16lab.experiments.sweeping import sweep
from bf16lab.experiments.tuning import tune
from bf16lab.runner import fingerprint
from bf16lab.study import Trial
from bf16lab.study.run import Run
from bf16lab.widgets.choices import Choice, Setup
from bf16lab.workloads import Workload, load_workload

#: The most seconds that one toggle spends timing.
_TIME_LIMIT = 2.5
#: The most seconds that it spends scoring each recipe on all batches. The speed shows before that.
_SCORE_LIMIT = 15.0
#: How long a toggle waits for the next one.
_PAUSE_S = 0.12

Action = Callable[[threading.Event], None]


class DashboardState:
    """Runs the latest request in a thread, and calls `changed` whenever there is news."""

    def __init__(self, wanted: Choice, own: Workload | None, changed: Callable[[], None]) -> None:
        #: The controls as the user left them, and what that comes to.
        self.wanted, self.choice = wanted, wanted.effective()
        self.own, self.changed = own, changed
        #: The baseline and every recipe that was tried, for each setup.
        self.studies: dict[Setup, Study] = {}
        #: Every run, oldest first.
        self.history: list[Choice] = []
        #: The results of `tune`, `sweep` and `converge`, under the function and what they hold for.
        self.experiments: dict[tuple[object, object], Any] = {}
        self.progress: tuple[float, str] | None = None
        #: Why the last action did not finish: a sentence to show, or the user's own cancel.
        self.problem: str | CancelledError = ""
        self.idle = threading.Event()
        self.idle.set()
        self._lock = threading.RLock()
        self._complete: set[Choice] = set()
        self._waiting: Action | None = None
        self._cancel = threading.Event()
        self._loaded: tuple[object, Workload] | None = None
        self._fingerprint: str | None = None

    @property
    def study(self) -> Study | None:
        return self.studies.get(self.choice.setup)

    @property
    def workload(self) -> Workload | None:
        """The chosen workload, if it is loaded."""
        setup, loaded = self.choice.setup, self._loaded
        if setup.origin == "own":
            return self.own
        return loaded[1] if loaded and loaded[0] == _load_key(setup) else None

    def run_of(self, choice: Choice, remark: str = "") -> Run | None:
        study = self.studies.get(choice.setup)
        return (
            Run(study, choice.recipe.label, remark) if study and choice.recipe.label in study.labels else None
        )

    def experiment(self, kind: object, choice: Choice | None = None) -> Any:
        return self.experiments.get(_scope(kind, choice or self.choice))

    def choose(self, wanted: Choice, *, again: bool = False) -> None:
        """Make a choice the current one, and measure it. What runs for an earlier choice is cancelled."""
        with self._lock:
            same = wanted.effective() == self.choice
            self.wanted, self.choice = wanted, wanted.effective()
            if again or not (same and self.progress):
                self.cancel()
                self.problem = ""
                if self.choice.setup.origin != "saved" and (again or self.choice not in self._complete):
                    self._complete.discard(self.choice)
                    self._start(lambda cancel: None)
        self.changed()

    def add_saved(self, title: str, study: Study) -> Setup:
        """Put a study into the history, under a title that is not taken."""
        with self._lock:
            taken = {setup.workload for setup in self.studies} | {self.own and self.own.name}
            titles = (f"{title} ({number})" if number > 1 else title for number in count(1))
            setup = Setup.of_saved(next(name for name in titles if name not in taken), study)
            self.studies[setup] = study
            self.history = [
                *self.history,
                *dict.fromkeys(Choice(setup, trial.recipe) for trial in study.trials),
            ]
        return setup

    def tune(self, metric: str, budget: float) -> None:
        """Start `tune`, whose answer becomes the choice."""
        choice = self.choice

        def action(cancel: threading.Event) -> None:
            best = tune(
                self._load(choice.setup, cancel), metric, budget, **self._options(choice.setup, cancel)
            )
            with self._lock:
                if not cancel.is_set():
                    self.experiments[_scope(tune, choice)] = best
                    self._record(choice.setup, best.study, keep=True)
                    self.wanted = self.choice = Choice(choice.setup, best.recipe)

        self._restart(action)

    def sweep(self, batches: list[int]) -> None:
        choice = self.choice

        def action(cancel: threading.Event) -> None:
            workload = self.own if choice.setup.origin == "own" and self.own else choice.setup.workload
            options = self._options(choice.setup, cancel) | self._streamed(sweep, choice)
            sweep(
                workload,
                choice.recipe,
                batches=batches,
                task=choice.setup.task,
                time_limit=_TIME_LIMIT,
                score_limit=_TIME_LIMIT,
                **options,
            )

        self._restart(action)

    def converge(self) -> None:
        choice = self.choice
        recipes = [Recipe(), choice.recipe]
        if choice.recipe.precision == "bf16":
            recipes.append(Recipe(precision="bf16", update="plain"))

        def action(cancel: threading.Event) -> None:
            options = self._options(choice.setup, cancel) | self._streamed(converge, choice)
            converge(self._load(choice.setup, cancel), recipes, live=False, **options)

        self._restart(action)

    def cancel(self) -> None:
        with self._lock:
            self._cancel.set()
            self._waiting = self.progress = None

    def _restart(self, action: Action) -> None:
        with self._lock:
            self.cancel()
            self._start(action)
        self.changed()

    def _start(self, action: Action) -> None:
        """Queue an action. After it, the choice is measured if it needs to be."""
        self._waiting, self.progress, self.problem = action, (0.0, "starting"), ""
        if self.idle.is_set():
            self.idle.clear()
            threading.Thread(target=self._work, daemon=True).start()

    def _work(self) -> None:
        while True:
            with self._lock:
                action, self._waiting = self._waiting, None
                if action is None:
                    self.idle.set()
                    return
                cancel = self._cancel = threading.Event()
            problem = ""
            try:
                for step in (self._notice_edits, action, self._measure):
                    if not cancel.wait(_PAUSE_S if step == self._notice_edits else 0):
                        step(cancel)
            except CancelledError:
                pass
            except Exception as error:
                problem = explain(error)
            with self._lock:
                if not cancel.is_set():
                    self.progress, self.problem = None, problem
            self.changed()

    def _options(self, setup: Setup, cancel: threading.Event) -> dict[str, Any]:
        def progress(done: float, text: str) -> None:
            with self._lock:
                if not cancel.is_set():
                    self.progress = done, text
            self.changed()

        return {"device": setup.device, "threads": setup.threads, "progress": progress, "cancel": cancel}

    def _streamed(self, kind: object, choice: Choice) -> dict[str, Any]:
        def update(result: object) -> None:
            self.experiments[_scope(kind, choice)] = result
            self.changed()

        return {"on_update": update}

    def _load(self, setup: Setup, cancel: threading.Event) -> Workload:
        if setup.origin == "own" and self.own and setup.batch:
            return self.own.with_batch(setup.batch)
        if self._loaded is None or self._loaded[0] != _load_key(setup):
            self._options(setup, cancel)["progress"](0.0, f"loading {setup.workload}")
            self._loaded = None
            self._loaded = _load_key(setup), load_workload(setup.workload, batch=setup.batch)
        return self._loaded[1]

    def _notice_edits(self, _: threading.Event) -> None:
        """Once the user's model has changed, its runs stay in the history, apart from the new ones."""
        if self.own is None:
            return
        before, self._fingerprint = self._fingerprint, fingerprint(self.own)
        with self._lock:
            for setup in [s for s in self.studies if s.origin == "own" and before != self._fingerprint]:
                self.history = [choice for choice in self.history if choice.setup != setup]
                self._complete = {choice for choice in self._complete if choice.setup != setup}
                self.add_saved(
                    f"{setup.workload}, batch {setup.batch}, before it changed", self.studies.pop(setup)
                )
                self.experiments = {}

    def _measure(self, cancel: threading.Event) -> None:
        choice = self.choice
        if cancel.is_set() or choice in self._complete:
            return

        def update(study: Study) -> None:
            last = study.trials[-1]
            if not cancel.is_set() and (last.samples_ms or last.status == "failed"):
                self._record(choice.setup, study)
                self.changed()

        # Once the model is known to be quick, fewer seconds give enough rounds.
        known = self.studies.get(choice.setup)
        limit = min(_TIME_LIMIT, 0.8 + 0.02 * known.summary["median_ms"][0]) if known else _TIME_LIMIT
        recipes = [] if choice.recipe == Recipe() else [choice.recipe]
        options: dict[str, Any] = self._options(choice.setup, cancel) | {
            "task": choice.setup.task,
            "time_limit": limit,
            "score_limit": _SCORE_LIMIT,
        }
        study = compare(self._load(choice.setup, cancel), recipes, on_update=update, **options)
        if not cancel.is_set() and study.trials[-1].status == "ok":
            self._complete |= {choice, Choice(choice.setup, Recipe())}

    def _record(self, setup: Setup, latest: Study, *, keep: bool = False) -> None:
        """Merge new trials into the setup's study. With `keep`, those that it has already stay as they are."""
        with self._lock:
            earlier = self.studies.get(setup)
            trials: dict[Recipe, Trial] = {trial.recipe: trial for trial in earlier.trials} if earlier else {}
            for trial in latest.trials:
                # The baseline keeps its tables until new ones arrive.
                if trial.recipe not in trials or not (keep or (trial.recipe == Recipe() and not trial.ops)):
                    trials[trial.recipe] = trial
            self.studies[setup] = replace(latest, trials=list(trials.values()))
            self.history = list(dict.fromkeys([*self.history, *(Choice(setup, recipe) for recipe in trials)]))


def _load_key(setup: Setup) -> tuple[str, int | None]:
    return setup.workload, setup.batch


def _scope(kind: object, choice: Choice) -> tuple[object, object]:
    """The key of an experiment's result. Tuning holds for any recipe, and a sweep for any batch."""
    if kind is tune:
        return kind, choice.setup
    return kind, choice.with_value("batch", None) if kind is sweep else choice
