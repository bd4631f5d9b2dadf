"""The views that have a button of their own, since each takes more than one measurement."""

from collections.abc import Callable
from html import escape
from typing import Any

import ipywidgets as widgets

from bf16lab.core.messages import bullets
from bf16lab.experiments.convergence import converge
from bf16lab.experiments.sweeping import default_batches, sweep
from bf16lab.experiments.tuning import tune
from bf16lab.metrics import METRICS
from bf16lab.plots.style import Figure
from bf16lab.widgets import parts
from bf16lab.widgets.controls import MAX_BATCH
from bf16lab.widgets.lab import Lab

KINDS: dict[str, object] = {"Training": converge, "Sweep": sweep, "Tune": tune}
_ABOUT = {
    "Training": "Train from one seed in FP32 and in this recipe.",
    "Sweep": "This recipe and its FP32 form, at each batch size.",
    "Tune": "Find the fastest recipe within the budget.",
}


class Experiments(widgets.VBox):
    def __init__(self, lab: Lab, complain: Callable[[str], None]) -> None:
        self.lab, self._complain = lab, complain
        self.metric = widgets.Dropdown(options=list(METRICS), description="Metric", layout={"width": "150px"})
        self.budget = widgets.FloatText(0.01, step=0.001, description="Budget", layout={"width": "140px"})
        self.batches = widgets.Text(description="Batches", layout={"width": "220px"})
        self.button = widgets.Button(button_style="primary", layout={"width": "auto"})
        self._about, self._result = widgets.HTML(), widgets.HTML()
        self._view = ""
        super().__init__(
            [parts.row(self.metric, self.budget, self.batches, self.button, self._about), self._result]
        )
        self.button.on_click(self._press)

    def _refusal(self) -> str:
        setup = self.lab.choice.setup
        if setup.origin == "saved":
            return "A saved study has no model to run."
        if self._view == "Tune" and not self.lab.choice.task.tunable:
            return "Tuning is for inference. Set Task to inference."
        if self._view == "Training" and not self.lab.choice.task.trains:
            return "Set Task to training, to see a step's phases and its gradient error."
        return ""

    def _press(self, _: object) -> None:
        if self._view == "Tune":
            self.lab.tune(self.metric.value, self.budget.value)
        elif self._view == "Training":
            self.lab.converge()
        else:
            words = (self.batches.value.strip() or self.batches.placeholder).replace(",", " ").split()
            if words and all(word.isdecimal() and 0 < int(word) <= MAX_BATCH for word in words):
                self.lab.sweep(list(map(int, words)))
            else:
                self._complain(f"Batches are whole numbers from 1 to {MAX_BATCH}, such as 1, 8, 64.")

    def refresh(self, view: str) -> list[Figure]:
        """Show the view's controls and its result in words, and return its figure."""
        self._view = view
        shown: list[tuple[Any, bool]] = [(self, view in KINDS), (self.batches, view == "Sweep")]
        for widget, visible in [*shown, (self.metric, view == "Tune"), (self.budget, view == "Tune")]:
            widget.layout.display = None if visible else "none"
        if view not in KINDS:
            return []
        self.batches.placeholder = ", ".join(map(str, default_batches(self.lab.choice.setup.batch or 1)))
        self.button.description = {"Training": "Plot convergence", "Sweep": "Run sweep", "Tune": "Run tune"}[
            view
        ]
        self.button.disabled = bool(self._refusal())
        self._about.value = f'<span class="bf16lab-help">{escape(self._refusal() or _ABOUT[view])}</span>'
        result = self.lab.experiment(KINDS[view])
        self._result.value = (
            "" if result is None else bullets(result.findings) if view == "Sweep" else result.as_html()
        )
        return [] if result is None else [result.plot()]
