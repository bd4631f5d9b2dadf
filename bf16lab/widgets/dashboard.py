"""Pick a workload, flip the toggles, and see speedup, time, conversions and error."""

import threading
from html import escape

import ipywidgets as widgets

from bf16lab.core import trees
from bf16lab.core.errors import CancelledError
from bf16lab.core.recipe import BEST_BF16, Recipe, as_recipes
from bf16lab.experiments.study import Study
from bf16lab.plots import layers
from bf16lab.plots.views import VIEWS
from bf16lab.runner import Settings
from bf16lab.study import Measurements
from bf16lab.study.findings import fastest
from bf16lab.study.run import Run
from bf16lab.widgets import cards, parts
from bf16lab.widgets.choices import Choice, Setup
from bf16lab.widgets.controls import Controls
from bf16lab.widgets.experiments import KINDS, Experiments
from bf16lab.widgets.figures import Figures
from bf16lab.widgets.files import FilePanel
from bf16lab.widgets.inputs import Panel
from bf16lab.widgets.state import DashboardState
from bf16lab.workloads import Workload
from bf16lab.workloads.catalog import default_batch

_NO_NAME = "Type the name of a model, and press Enter."
_NOT_SAVED = "The saved study has no run of this recipe. The history lists those that it has."


class Dashboard(widgets.VBox):
    """A widget to pick a workload and a recipe, and see speed, time and error. It never blocks the kernel.

    Args:
        workload: A `Workload`, a name for `load_workload`, or a saved `Study`. By default, "digits".
        recipe: The recipe to begin with.
    """

    def __init__(self, workload: Workload | Study | str | None = None, recipe: Recipe = BEST_BF16) -> None:
        if not isinstance(workload, (Workload, Study, str, type(None))):
            raise TypeError(
                f"Expected a Workload, such as Workload(model, args=(x,)), not {type(workload).__name__}."
            )
        own = workload if isinstance(workload, Workload) else None
        name = workload if isinstance(workload, str) else "digits"
        setup = Setup(name, "named", default_batch(name), Settings.task, "cpu", Settings().default_threads())
        if own:
            device = str(trees.device_of(own.model, (own.args, own.kwargs)))
            setup = Setup(own.name, "own", own.batch_size, Settings.task, device, setup.threads)
        self._state = state = DashboardState(Choice(setup, as_recipes(recipe)[0]), own, self._refresh)
        self._drawing = threading.RLock()
        self._drawn: dict[str, object] = {}
        #: The run to compare with, in place of the baseline.
        self._against: Choice | None = None

        self.controls = Controls(state)
        self.view = widgets.ToggleButtons(options=list(dict.fromkeys([*VIEWS, *KINDS]))).add_class(
            "bf16lab-tabs"
        )
        self._experiments, self._files = Experiments(state, self._show_problem), FilePanel(state, self._open)
        self._button = widgets.Button(layout={"width": "116px"})
        self._bar = widgets.FloatProgress(min=0, max=1, layout={"width": "140px"})
        self._status, self._verdict = widgets.HTML(), widgets.HTML()
        self._layer, self._history, self._code = (Panel(self._act) for _ in range(3))
        self._figures = Figures()
        results = [self._verdict, self.view, self._layer, self._experiments, self._figures]
        top = parts.row(self._button, self._bar, self._status)
        main = [top, *results, self._history, self._code, self._files]
        columns = widgets.HBox([self.controls, widgets.VBox(main).add_class("bf16lab-main")])
        super().__init__([parts.stylesheet(), columns.add_class("bf16lab-columns")])
        for style in ("bf16lab", "tex2jax_ignore", "mathjax_ignore"):
            self.add_class(style)
        self.view.observe(lambda _: self._refresh(), "value")
        self._figures.observe(lambda _: self._refresh(), "selected")
        self._button.on_click(self._press)
        if isinstance(workload, Study):
            self._open(f"{workload.workload.name} (saved)", workload)
        else:
            state.choose(state.wanted)

    @property
    def study(self) -> Study | None:
        """The baseline and every recipe measured so far on the current workload and settings."""
        return self._state.study

    @property
    def recipe(self) -> Recipe:
        """The recipe that the controls are set to."""
        return self._state.choice.recipe

    def wait(self, timeout: float | None = None) -> Study | None:
        """Block until the current choice is measured.

        Args:
            timeout: The seconds after which to raise TimeoutError. By default there is no limit.

        Returns:
            The study, or None if nothing could be measured.
        """
        if not self._state.idle.wait(timeout):
            raise TimeoutError(f"The dashboard is still measuring after {timeout} s.")
        return self.study

    def close(self) -> None:
        """Stop measuring, and remove the widget."""
        if hasattr(self, "_figures"):
            self._state.cancel()
            super().close()

    def _open(self, title: str, study: Study) -> None:
        label = fastest(study)
        self._state.choose(Choice(self._state.add_saved(title, study), study.recipes[label]))

    def _show_problem(self, problem: str | CancelledError) -> None:
        self._state.problem = problem
        self._refresh()

    def _press(self, _: object) -> None:
        if self._state.progress:
            self._state.cancel()
            self._show_problem(CancelledError())
        else:
            self._state.choose(self._state.wanted, again=True)

    def _patterns(self, study: Measurements) -> list[str]:
        """The selected layers, as `keep_fp32` takes them."""
        known = {*study.ops["module"], *study.errors["module"]}
        return layers.as_patterns(layers.untag(self._figures.selected), known)

    def _act(self, action: str, argument: str) -> None:
        state = self._state
        if action == "deselect":
            self._figures.selected = ""
        elif action == "keep" and state.study:
            kept, patterns = set(state.choice.recipe.keep_fp32), set(self._patterns(state.study))
            state.choose(
                state.wanted.with_value("keep_fp32", kept - patterns if patterns <= kept else kept | patterns)
            )
        elif action == "show":
            state.choose(state.history[int(argument)])
        elif action == "compare":
            chosen = state.history[int(argument)]
            self._against = None if chosen == self._against else chosen
            self._refresh()

    def _runs(self, choice: Choice) -> tuple[Run | None, Run | None]:
        """The chosen run, and the one that it is shown against."""
        state, against = self._state, self._against
        run = None if self.controls.awaits_name else state.run_of(choice)
        if run is None or against is None or against == choice or against.setup not in state.studies:
            return run, run and run.baseline
        remarks = choice.setup.words(against.setup), against.setup.words(choice.setup)
        return state.run_of(choice, remarks[0]), state.run_of(against, remarks[1])

    def _is_new(self, part: str, *content: object) -> bool:
        before, self._drawn[part] = self._drawn.get(part), content
        return before != content

    def _refresh(self) -> None:
        with self._drawing:
            state = self._state
            self.controls.refresh()
            choice, progress, problem = state.choice, state.progress, state.problem
            if self._is_new("workload", choice.setup.workload):
                self._figures.selected = ""
            run, other = self._runs(choice)
            live = choice.setup.origin != "saved"
            hint = _NO_NAME if self.controls.awaits_name else "" if run or live else _NOT_SAVED
            self._button.description = "Cancel" if progress else "Measure again"
            self._button.disabled = not live or self.controls.awaits_name
            self._bar.layout.display = None if progress else "none"
            self._bar.value, text = progress or (
                0.0,
                str(problem) if isinstance(problem, CancelledError) else hint,
            )
            self._status.value = f'<span class="bf16lab-status">{escape(text)}</span>'
            if self._is_new("verdict", choice, run, other, problem):
                failure = parts.problem(problem) if problem and isinstance(problem, str) else ""
                study = state.studies.get(choice.setup)
                findings = study.findings if run and study else []
                self._verdict.value = failure + cards.headline(choice, run, other, findings)
            self._draw(run if run and run.trial.status == "ok" else None, other, live)
            if self._is_new("history", choice, self._against, *list(state.studies.values())):
                self._history.value, self._code.value = (
                    cards.history(state, self._against),
                    cards.code(choice),
                )

    def _draw(self, run: Run | None, other: Run | None, live: bool) -> None:
        view, selected = self.view.value, layers.untag(self._figures.selected)
        result = self._state.experiment(KINDS.get(view))
        if self._is_new("figures", self._state.choice, run, other, view, result, not self._state.progress):
            measured = VIEWS[view](run, other) if run and other and view in VIEWS else []
            if (
                self._state.progress
            ):  # An empty figure would say that there is nothing, where more is to come.
                measured = [figure for figure in measured if figure.data]
            self._figures.draw([*self._experiments.refresh(view), *measured])
        if self._is_new("layer", run, other, selected):
            card = ""
            if run and other and selected:
                card = cards.layer(selected, run, other, self._patterns(run.study), live=live)
            self._layer.value = card
