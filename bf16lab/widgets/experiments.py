"""The views that have a button of their own, since each takes more than one measurement."""

from collections.abc import Callable
from html import escape
from typing import Any

import ipywidgets as widgets

from bf16lab.core.display import bullets
from bf16lab.experiments.convergence import converge
from bf16lab.experiments.sweeping import default_batches, sweep
from bf16lab.experiments.tuning import tune
from bf16lab.metrics import METRICS
from bf16lab.plots.style import Figure
from bf16lab.widgets import parts
from bf16lab.widgets.controls import MAX_BATCH
from bf16lab.widgets.state import DashboardState

#: The library call behind each view.
KINDS: dict[str, object] = {"Training": converge, "Sweep": sweep, "Tune": tune}
#: The caption of each one's button, and the sentence beside it.
_WORDS: dict[object, tuple[str, str]] = {
    converge: ("Plot convergence", "Train from one seed in FP32 and in this recipe."),
    sweep: ("Run sweep", "This recipe and its FP32 form, at each batch size."),
    tune: ("Run tune", "Find the fastest recipe within the budget."),
}


class Experiments(widgets.VBox):
    def __init__(self, state: DashboardState, show_problem: Callable[[str], None]) -> None:
        self.state, self._show_problem = state, show_problem
        self.metric = widgets.Dropdown(options=list(METRICS), description="Metric", layout={"width": "150px"})
        self.budget = widgets.FloatText(0.01, step=0.001, description="Budget", layout={"width": "140px"})
        self.batches = widgets.Text(description="Batches", layout={"width": "220px"})
        self.button = widgets.Button(button_style="primary", layout={"width": "auto"})
        self._about, self._result = widgets.HTML(), widgets.HTML()
        self._kind: object = None
        super().__init__(
            [parts.row(self.metric, self.budget, self.batches, self.button, self._about), self._result]
        )
        self.button.on_click(self._press)

    def _refusal(self) -> str:
        setup = self.state.choice.setup
        if setup.origin == "saved":
            return "A saved study has no model to run."
        if self._kind is tune and not self.state.choice.task.tunable:
            return "Tuning is for inference. Set Task to inference."
        if self._kind is converge and not self.state.choice.task.trains:
            return "Set Task to training, to see a step's phases and its gradient error."
        return ""

    def _press(self, _: object) -> None:
        if self._kind is tune:
            self.state.tune(self.metric.value, self.budget.value)
        elif self._kind is converge:
            self.state.converge()
        else:
            words = (self.batches.value.strip() or self.batches.placeholder).replace(",", " ").split()
            if words and all(word.isdecimal() and 0 < int(word) <= MAX_BATCH for word in words):
                self.state.sweep(list(map(int, words)))
            else:
                self._show_problem(f"Batches are whole numbers from 1 to {MAX_BATCH}, such as 1, 8, 64.")

    def refresh(self, view: str) -> list[Figure]:
        """Show the view's controls and its result in words, and return its figure."""
        self._kind = kind = KINDS.get(view)
        shown: list[tuple[Any, bool]] = [(self, kind is not None), (self.batches, kind is sweep)]
        for widget, visible in [*shown, (self.metric, kind is tune), (self.budget, kind is tune)]:
            widget.layout.display = None if visible else "none"
        if kind is None:
            return []
        self.batches.placeholder = ", ".join(map(str, default_batches(self.state.choice.setup.batch or 1)))
        self.button.description, about = _WORDS[kind]
        self.button.disabled = bool(self._refusal())
        self._about.value = f'<span class="bf16lab-help">{escape(self._refusal() or about)}</span>'
        result = self.state.experiment(kind)
        self._result.value = (
            "" if result is None else bullets(result.findings) if kind is sweep else result.as_html()
        )
        return [] if result is None else [result.plot()]
