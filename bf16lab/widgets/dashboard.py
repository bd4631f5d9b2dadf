"""Pick a workload, flip the toggles, and see speedup, time by operator, and error."""

import threading
from dataclasses import replace
from html import escape
from typing import Any

import ipywidgets as widgets

from bf16lab import hardware
from bf16lab.recipe import BEST_BF16, CHOICES, Recipe
from bf16lab.study import Study
from bf16lab.widgets import parts, views
from bf16lab.widgets.figures import Figures
from bf16lab.widgets.lab import Choice, Lab
from bf16lab.workloads import SAMPLES, Workload

_HELP = {
    "fp32": "The model as it is",
    "bf16": "FP32's range with 8 significant bits",
    "fp16": "11 significant bits, and nothing above 65,504",
    "tf32": "FP32 storage with 11-bit matmuls, on CUDA",
    "precast": "Matmuls and convs in low precision, their weights converted once",
    "autocast": "Stock torch.autocast, which converts the weights on each call",
    "full": "Everything converted, as model.to(dtype) does",
    "native": "The layout that the model has",
    "channels_last": "The layout that conv kernels want",
    "none": "Op by op",
    "fold": "Batch norms folded into the layers before them",
    "graph": "Fused, prepacked oneDNN kernels; ready in seconds",
    "compile": "torch.compile with freezing; takes up to a minute",
}


class Dashboard(widgets.VBox):
    """The lab as a widget. With no workload it starts on a sample. Measuring never blocks the kernel."""

    def __init__(self, workload: Workload | str | None = None, recipe: Recipe = BEST_BF16) -> None:
        if not isinstance(workload, (Workload, str, type(None))):
            raise TypeError(
                f"Expected a Workload, such as Workload(model, args=(x,)), not {type(workload).__name__}."
            )
        own = workload if isinstance(workload, Workload) else None
        self._lab, self._first = Lab(own, self._refresh), recipe
        self._drawing = threading.RLock()
        self._drawn: object = None
        self._quiet = False

        options: list[tuple[str, str]] = [
            (f"{name}: {sample.about}", name) for name, sample in SAMPLES.items()
        ]
        if workload is not None and workload not in SAMPLES:
            options.insert(0, (own.name, "") if own else (str(workload), str(workload)))
        start = workload if isinstance(workload, str) else options[0][1]
        self.workload = widgets.Dropdown(options=options, value=start, layout={"width": "330px"})
        self.batch = widgets.BoundedIntText(min=1, max=1 << 20, layout={"width": "80px"})
        self.keep_fp32 = widgets.Text(
            ", ".join(recipe.keep_fp32), placeholder="module paths or globs", continuous_update=False
        )
        device = next((weight.device for weight in own.model.parameters()), "cpu") if own else "cpu"
        #: The toggle for each of these fields of the recipe.
        self.toggles = {
            name: _toggle(name, recipe, device) for name in ("precision", "casting", "layout", "fusion")
        }
        self.view = widgets.ToggleButtons(options=list(views.VIEWS))
        self._button = widgets.Button(layout={"width": "120px"})
        self._bar = widgets.FloatProgress(min=0, max=1, layout={"width": "160px"})
        self._status, self._verdict, self._remarks = widgets.HTML(), widgets.HTML(), widgets.HTML()
        self._figures = Figures()
        fields = {"workload": self.workload, "batch": self.batch, "keep in FP32": self.keep_fp32}
        super().__init__(
            [
                parts.stylesheet(),
                *(
                    parts.row(*map(parts.captioned, group, group.values()))
                    for group in (fields, self.toggles)
                ),
                parts.row(self._button, self._bar, self._status),
                self._verdict,
                self.view,
                self._figures,
                self._remarks,
            ]
        )
        for name in ("bf16lab", "tex2jax_ignore", "mathjax_ignore"):
            self.add_class(name)
        self.workload.observe(self._switch_workload, "value")
        for control in (self.batch, self.keep_fp32, *self.toggles.values()):
            control.observe(lambda _: self._choose(), "value")
        self.view.observe(lambda _: self._refresh(), "value")
        self._button.on_click(self._press)
        self._switch_workload(None)

    @property
    def study(self) -> Study | None:
        """The baseline and every recipe measured so far on the current workload."""
        return self._lab.study

    @property
    def recipe(self) -> Recipe:
        keep = [name.strip() for name in self.keep_fp32.value.split(",") if name.strip()]
        fields = {name: toggle.value for name, toggle in self.toggles.items()}
        if fields["precision"] in ("fp32", "tf32"):  # These would only measure one model under two names.
            fields["casting"], keep = "precast", []
        return replace(self._first, keep_fp32=keep, **fields)

    def wait(self, timeout: float | None = None) -> Study | None:
        """Block until the current choice is measured, and return the study."""
        if not self._lab.idle.wait(timeout):
            raise TimeoutError(f"The dashboard is still measuring after {timeout} s.")
        return self.study

    def close(self) -> None:
        if hasattr(self, "_lab"):
            self._lab.cancel()
            super().close()

    def _switch_workload(self, _: object) -> None:
        sample = SAMPLES.get(self.workload.value)
        self._quiet = True
        self.batch.value = sample.batch if sample else 1
        self.batch.disabled = not self.workload.value
        self.batch.layout.visibility = "visible" if self.workload.value else "hidden"
        self._quiet = False
        self._choose()

    def _choose(self, *, again: bool = False) -> None:
        low = self.toggles["precision"].value in ("bf16", "fp16")
        self.toggles["casting"].disabled = self.keep_fp32.disabled = not low
        if not self._quiet:
            name = self.workload.value or None
            self._lab.choose(Choice(name, name and self.batch.value, self.recipe), again=again)

    def _press(self, _: object) -> None:
        if self._lab.progress:
            self._lab.cancel()
            self._refresh()
        else:
            self._choose(again=True)

    def _refresh(self) -> None:
        with self._drawing:
            lab = self._lab
            progress, study, label = lab.progress, lab.study, lab.label
            self._button.description = "Cancel" if progress else "Measure again"
            self._bar.layout.display = None if progress else "none"
            self._bar.value, text = progress or (0.0, "" if label or lab.problem else "Cancelled.")
            self._status.value = escape(text)
            if self._drawn == (showing := (study, label, self.view.value, lab.problem)):
                return
            self._drawn = showing
            failure = parts.problem(lab.problem) if lab.problem else ""
            # Until the chosen recipe has a result, nothing shows that could be taken for one.
            if study is None or label not in study.labels:
                self._verdict.value, self._remarks.value = failure, ""
                self._figures.draw([])
                return
            self._verdict.value = failure + views.verdict(study, label)
            self._figures.draw(views.VIEWS[self.view.value](study, label))
            self._remarks.value = views.remarks(study, label)


def _toggle(field: str, recipe: Recipe, device: Any) -> Any:
    options = list(CHOICES[field])
    if field == "precision":
        options = [
            name
            for name in options
            if name == recipe.precision or hardware.support(name, device) != "unsupported"
        ]
    return widgets.ToggleButtons(
        options=options, value=getattr(recipe, field), tooltips=[_HELP[o] for o in options]
    )
