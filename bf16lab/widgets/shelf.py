"""Save the study, write its report, or open another."""

from collections.abc import Callable
from html import escape
from pathlib import Path

import ipywidgets as widgets

from bf16lab.study import Study
from bf16lab.widgets import parts
from bf16lab.widgets.lab import Lab


class Shelf(widgets.VBox):
    def __init__(self, lab: Lab, show: Callable[[str, Study], None]) -> None:
        self.lab, self._show = lab, show
        self.path = widgets.Text("study.json", description="File", layout={"flex": "1 1 160px"})
        self.buttons = {
            name: widgets.Button(description=name, layout={"width": "auto"})
            for name in ("Save study", "Open study", "Write report")
        }
        self.message = widgets.HTML()
        self._warned: Path | None = None
        super().__init__([parts.row(self.path, *self.buttons.values()), self.message])
        for button in self.buttons.values():
            button.on_click(lambda pressed: self._press(pressed.description))

    def _press(self, action: str) -> None:
        try:
            self.message.value = f'<span class="bf16lab-help">{escape(self._act(action))}</span>'
        except (OSError, ValueError) as error:
            self.message.value = parts.problem(str(error))

    def _act(self, action: str) -> str:
        warned, self._warned = self._warned, None
        if not self.path.value.strip():
            raise ValueError("Type the name of a file, such as study.json.")
        path, study = Path(self.path.value.strip()).expanduser(), self.lab.study
        if action == "Open study":
            if not path.is_file():
                raise ValueError(f"There is no file {path.resolve()}.")
            self._show(path.name, Study.load(path))
            return f"Opened {path}. Its runs are in the history."
        if study is None:
            raise ValueError("Nothing has been measured with these settings yet.")
        target = path.with_suffix(".html") if action == "Write report" else path
        if target.exists() and target != warned:
            self._warned = target
            raise ValueError(f"{target} exists. Press {action} again to replace it, or change the name.")
        if action == "Save study":
            return f"Saved {len(study.trials)} runs to {study.save(target)}."
        run = self.lab.run_of(self.lab.choice)
        return f"Wrote {study.report(target, run.label if run and run.trial.status == 'ok' else None)}."
