"""The dashboard's column of controls: one for each part of a choice."""

import threading
from dataclasses import replace
from html import escape
from pathlib import Path
from typing import Any

import ipywidgets as widgets
import psutil
import torch

from bf16lab.core.recipe import CHOICES, PASS_NAMES
from bf16lab.runner import Settings
from bf16lab.tasks import TASKS, get_task
from bf16lab.widgets.choices import Choice, Setup, why_disabled, why_idle
from bf16lab.widgets.inputs import Toggles
from bf16lab.widgets.state import DashboardState
from bf16lab.workloads import SAMPLES
from bf16lab.workloads.catalog import default_batch

MAX_BATCH = 4096

_TITLES = {
    "keep_fp32": "Keep in FP32",
    "skip_passes": "Skip passes",
    "loss_scaling": "Loss scaling",
    "hub": "Model",
}
_HELP: dict[object, str] = {
    "hub": "A hub name or a folder. Press Enter to load it.",
    "batch": "Samples in one call.",
    "threads": "CPU threads for one call.",
    "keep_fp32": "Module paths or globs. Or click a layer.",
    "skip_passes": "Turn passes off, to see what each is worth.",
    "backend": "Any backend that torch.compile knows.",
    "cpu": "This machine's CPU.",
    "fp32": "The model as it is.",
    "bf16": "FP32's range, with 8 significant bits.",
    "fp16": "11 significant bits, nothing above 65,504.",
    "tf32": "FP32 storage, with 11-bit matmuls.",
    "precast": "Matmuls in 16 bits, weights cast once.",
    "autocast": "Stock autocast: weights cast on each call.",
    "full": "Norms and residuals in 16 bits too.",
    "native": "The memory layout that the model has.",
    "channels_last": "The layout that conv kernels want.",
    "none": "Op by op.",
    "fold": "Batch norms folded into their layers.",
    "graph": "Fused, prepacked kernels, in seconds.",
    "compile": "torch.compile. It takes up to a minute.",
    "auto": "Generated kernels where they are the faster.",
    "generated": "Compiled for the model, run as one call.",
    "onednn": "PyTorch's own fused operators.",
    "master": "FP32 master weights: exact updates.",
    "split": "FP32 weights alone: exact, for SGD.",
    "plain": "Rounded after each step: loses updates.",
    True: "Keeps small FP16 gradients from vanishing.",
    False: "Small FP16 gradients flush to zero.",
}
_HUB = "named", ""


class Controls(widgets.VBox):
    def __init__(self, state: DashboardState) -> None:
        self.state = state
        gpus = [f"cuda:{index}" for index in range(max(1, torch.cuda.device_count()))]
        self._options: dict[str, Any] = CHOICES | {
            "task": [task.name for task in TASKS],
            "device": ("cpu", *gpus),
            "loss_scaling": (True, False),
        }
        #: Each control, under the name of its field.
        self.inputs: dict[str, Any] = {name: Toggles(title=_title(name)) for name in self._options}
        cores = max(psutil.cpu_count() or 1, state.wanted.setup.threads)
        self.inputs |= {
            "workload": widgets.Dropdown(),
            "hub": widgets.Text(placeholder="distilbert/distilgpt2", continuous_update=False),
            "batch": widgets.BoundedIntText(min=1, max=max(MAX_BATCH, state.wanted.setup.batch or 1)),
            "threads": widgets.BoundedIntText(min=1, max=cores),
            "keep_fp32": widgets.Text(continuous_update=False),
            "skip_passes": widgets.SelectMultiple(options=PASS_NAMES, rows=4),
            "backend": widgets.Text(continuous_update=False),
        }
        self._captions = {name: widgets.HTML() for name in self.inputs if name not in self._options}
        self._boxes = self.inputs | {
            name: widgets.VBox([caption, self.inputs[name]]).add_class("bf16lab-field")
            for name, caption in self._captions.items()
        }
        first = "workload hub batch task precision casting layout fusion update loss_scaling keep_fp32"
        more = widgets.VBox(
            [self._boxes[name] for name in ("device", "threads", "kernels", "skip_passes", "backend")]
        )
        folded = widgets.Accordion([more], titles=["Device, threads, passes"])
        super().__init__([*(self._boxes[name] for name in first.split()), folded])
        self.add_class("bf16lab-controls")
        self._lock = threading.RLock()
        self._showing: object = None
        self._syncing = False
        for name, control in self.inputs.items():
            control.observe(lambda change, name=name: self._changed(name, change["new"]), "value")

    @property
    def awaits_name(self) -> bool:
        """Whether the user has asked for a hub model, and not yet named it."""
        return bool(self.inputs["workload"].value == _HUB)

    def _changed(self, name: str, value: Any) -> None:
        with self._lock:
            if self._syncing:
                return
        state, wanted = self.state, self.state.wanted
        self._showing = None
        if name == "hub" and (text := value.strip()):
            known = text.lower() in SAMPLES or text.startswith("hf:") or Path(text).expanduser().is_dir()
            name, value = "workload", ("named", text if known else f"hf:{text}")
        if name == "hub" or value == _HUB:
            self._boxes["hub"].layout.display = None
            self._showing = self._shown_state()
            state.cancel()
            state.changed()
        elif name == "workload":
            state.choose(self._switched(*value))
        elif name == "keep_fp32":
            state.choose(wanted.with_value(name, [path.strip() for path in value.split(",") if path.strip()]))
        else:
            state.choose(wanted.with_value(name, value.strip() or "inductor" if name == "backend" else value))

    def _switched(self, origin: str, name: str) -> Choice:
        """Another workload, at its own batch size. Module paths do not carry over."""
        state, before = self.state, self.state.wanted.setup
        if origin == "saved":
            return next(
                c for c in reversed(state.history) if (c.setup.origin, c.setup.workload) == (origin, name)
            )
        own = state.own if origin == "own" else None
        setup = replace(
            before, workload=name, origin=origin, batch=own.batch_size if own else default_batch(name)
        )
        if before.origin == "saved":
            setup = replace(setup, device="cpu", threads=Settings().default_threads())
        if own and get_task(setup.task).why_unsuitable(own):
            setup = replace(setup, task=Settings.task)
        return Choice(setup, replace(state.wanted.recipe, keep_fp32=()))

    def _shown_state(self) -> object:
        state = self.state
        workload = state.workload
        unsuitable = [workload and task.why_unsuitable(workload) for task in TASKS]
        return state.choice, frozenset(list(state.studies)), unsuitable

    def refresh(self) -> None:
        """Show the current choice. A control that the user is changing is left alone unless that choice is new."""
        with self._lock:
            latest, choice = self._shown_state(), self.state.choice
            before, self._showing, self._syncing = self._showing, latest, True
            try:
                if before != latest:
                    self._describe(choice)
                if not isinstance(before, tuple) or before[0] != choice:
                    self._set_values(choice)
            finally:
                self._syncing = False

    def _describe(self, choice: Choice) -> None:
        setup = choice.setup
        for name, values in self._options.items():
            self.inputs[name].options = [
                (
                    value,
                    {True: "on", False: "off"}.get(value, value),
                    get_task(value).about if name == "task" else _HELP.get(value, "A CUDA GPU."),
                    why_idle(name, choice) or why_disabled(name, value, choice, self.state.workload),
                )
                for value in values
            ]
        about = {"own": "Your own model.", "saved": "A saved study. Nothing is measured."}.get(setup.origin)
        about = about or (
            SAMPLES[setup.workload].about + "." if setup.workload in SAMPLES else "A pretrained model."
        )
        for name, caption in self._captions.items():
            self.inputs[name].disabled = bool(idle := why_idle(name, choice))
            text = escape(idle or _HELP.get(name, about))
            caption.value = (
                f'<div class="bf16lab-title">{_title(name)}</div><div class="bf16lab-help">{text}</div>'
            )
        for name in ("update", "loss_scaling"):
            self._boxes[name].layout.display = None if choice.task.trains else "none"
        setups: list[Setup] = [*(run.setup for run in self.state.history), setup]
        keys = [("own", self.state.own.name)] if self.state.own else []
        keys += [*(("named", name) for name in SAMPLES), *((one.origin, one.workload) for one in setups)]
        options = (*((key[1], key) for key in dict.fromkeys(keys)), ("a hub model or a folder…", _HUB))
        if options != (menu := self.inputs["workload"]).options:
            menu.options, menu.value = options, (setup.origin, setup.workload)

    def _set_values(self, choice: Choice) -> None:
        setup = choice.setup
        special = {
            "workload": (setup.origin, setup.workload),
            "hub": "",
            "batch": setup.batch or 1,
            "keep_fp32": ", ".join(choice.recipe.keep_fp32),
        }
        for name, control in self.inputs.items():
            control.value = special[name] if name in special else choice.value(name)
        self._boxes["hub"].layout.display = "none"
        for name in ("batch", "threads"):
            self._boxes[name].layout.display = "none" if setup.origin == "saved" else None


def _title(name: str) -> str:
    return _TITLES.get(name, name.capitalize())
