"""The dashboard's state, apart from its widgets: what is wanted, what is running, what has been measured."""

import threading
from collections.abc import Callable
from dataclasses import dataclass, replace

from bf16lab.comparison import compare
from bf16lab.messages import brief
from bf16lab.recipe import Recipe
from bf16lab.study import Study, Trial
from bf16lab.turns import CancelledError
from bf16lab.workloads import Workload, load_workload

#: The most seconds that one toggle spends timing.
_TIME_LIMIT = 4.0


@dataclass(frozen=True)
class Choice:
    #: A name for `load_workload`, or None for the user's own workload.
    workload: str | None
    batch: int | None
    recipe: Recipe

    @property
    def subject(self) -> tuple[str | None, int | None]:
        return self.workload, self.batch


class Lab:
    """Measures the latest choice in a thread, and calls `changed` from there whenever there is news."""

    def __init__(self, own: Workload | None, changed: Callable[[], None]) -> None:
        self.own, self.changed = own, changed
        self.choice: Choice | None = None
        #: For each workload and batch, the baseline and every recipe that was tried on it.
        self.studies: dict[tuple[str | None, int | None], Study] = {}
        self.progress: tuple[float, str] | None = None
        self.problem = ""
        self.idle = threading.Event()
        self.idle.set()
        self._lock = threading.RLock()
        self._complete: set[Choice] = set()
        self._waiting: Choice | None = None
        self._cancel = threading.Event()
        self._loaded: tuple[object, Workload] | None = None

    @property
    def study(self) -> Study | None:
        return self.studies.get(self.choice.subject) if self.choice else None

    @property
    def label(self) -> str | None:
        """The chosen recipe's label, once the study has it."""
        study, choice = self.study, self.choice
        return choice.recipe.label if study and choice and choice.recipe.label in study.labels else None

    def choose(self, choice: Choice, *, again: bool = False) -> None:
        """Whatever is running for an earlier choice is cancelled."""
        with self._lock:
            self.cancel()
            self.choice, self.problem = choice, ""
            if again or choice not in self._complete:
                self._complete.discard(choice)
                self._waiting, self.progress = choice, (0.0, "starting")
                if self.idle.is_set():
                    self.idle.clear()
                    threading.Thread(target=self._work, daemon=True).start()
        self.changed()

    def cancel(self) -> None:
        with self._lock:
            self._cancel.set()
            self._waiting = self.progress = None

    def _work(self) -> None:
        while True:
            with self._lock:
                choice, self._waiting = self._waiting, None
                if choice is None:
                    self.idle.set()
                    return
                cancel = self._cancel = threading.Event()
            problem = ""
            try:
                self._measure(choice, cancel)
            except CancelledError:
                pass
            except Exception as error:
                problem = brief(error).removeprefix("TrialError: ")
            with self._lock:
                if not cancel.is_set():
                    self.progress, self.problem = None, problem
            self.changed()

    def _measure(self, choice: Choice, cancel: threading.Event) -> None:
        def progress(done: float, text: str) -> None:
            with self._lock:
                if not cancel.is_set():
                    self.progress = done, text
            self.changed()

        def update(study: Study) -> None:
            if not cancel.is_set() and (study.trials[-1].samples_ms or study.trials[-1].status == "failed"):
                self.studies[choice.subject] = _merged(self.studies.get(choice.subject), study)
                self.changed()

        if self._loaded is None or self._loaded[0] != choice.subject:
            progress(0.0, f"loading {choice.workload or 'the model'}")
            self._loaded = None
            workload = (
                self.own if choice.workload is None else load_workload(choice.workload, batch=choice.batch)
            )
            assert workload is not None
            self._loaded = choice.subject, workload
        recipes = [] if choice.recipe == Recipe() else [choice.recipe]
        options = {"time_limit": _TIME_LIMIT, "progress": progress, "cancel": cancel, "on_update": update}
        study = compare(self._loaded[1], recipes, **options)  # type: ignore[arg-type]
        if not cancel.is_set() and study.trials[-1].status == "ok":
            self._complete.add(choice)


def _merged(history: Study | None, latest: Study) -> Study:
    """The history with the latest trials in it. The baseline keeps its tables until new ones arrive."""
    trials: dict[Recipe, Trial] = {trial.recipe: trial for trial in history.trials} if history else {}
    for trial in latest.trials:
        if trial.recipe != Recipe() or trial.ops or trial.recipe not in trials:
            trials[trial.recipe] = trial
    return replace(latest, trials=list(trials.values()))
