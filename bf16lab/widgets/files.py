"""Save the study, write its report, or open another."""

from collections.abc import Callable
from functools import partial
from html import escape
from pathlib import Path

import ipywidgets as widgets

from bf16lab.experiments.study import Study
from bf16lab.widgets import parts
from bf16lab.widgets.state import DashboardState


class FilePanel(widgets.VBox):
    def __init__(self, state: DashboardState, show: Callable[[str, Study], None]) -> None:
        self.state, self._show = state, show
        self.path = widgets.Text("study.json", description="File", layout={"flex": "1 1 160px"})
        actions = {"Save study": self._save, "Open study": self._open, "Write report": self._report}
        self.buttons = {name: widgets.Button(description=name, layout={"width": "auto"}) for name in actions}
        self.message = widgets.HTML()
        #: The existing file that this press refused to replace, and the one that the press before it did.
        self._refused: Path | None = None
        self._refused_before: Path | None = None
        super().__init__([parts.row(self.path, *self.buttons.values()), self.message])
        for name, action in actions.items():
            self.buttons[name].on_click(partial(self._press, action))

    def _press(self, action: Callable[[Path, str], str], button: widgets.Button) -> None:
        self._refused_before, self._refused = self._refused, None
        try:
            if not (name := self.path.value.strip()):
                raise ValueError("Type the name of a file, such as study.json.")
            outcome = action(Path(name).expanduser(), button.description)
            self.message.value = f'<span class="bf16lab-help">{escape(outcome)}</span>'
        except (OSError, ValueError) as error:
            self.message.value = parts.problem(str(error))

    def _open(self, path: Path, _: str) -> str:
        if not path.is_file():
            raise ValueError(f"There is no file {path.resolve()}.")
        self._show(path.name, Study.load(path))
        return f"Opened {path}. Its runs are in the history."

    def _save(self, path: Path, button: str) -> str:
        study = self._study_to_write(path, button)
        return f"Saved {len(study.trials)} runs to {study.save(path)}."

    def _report(self, path: Path, button: str) -> str:
        target, run = path.with_suffix(".html"), self.state.run_of(self.state.choice)
        label = run.label if run and run.trial.status == "ok" else None
        return f"Wrote {self._study_to_write(target, button).report(target, label)}."

    def _study_to_write(self, target: Path, button: str) -> Study:
        """The current study, if `target` may be written. Replacing a file takes a second press."""
        if (study := self.state.study) is None:
            raise ValueError("Nothing has been measured with these settings yet.")
        if target.exists() and target != self._refused_before:
            self._refused = target
            raise ValueError(f"{target} exists. Press {button} again to replace it, or change the name.")
        return study
