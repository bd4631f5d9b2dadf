"""What the dashboard's controls can be set to, and why some settings cannot work here."""

import os
import shutil
from dataclasses import dataclass, fields, replace
from typing import Any

import torch

from bf16lab import hardware
from bf16lab.core.messages import counted
from bf16lab.core.recipe import Recipe
from bf16lab.experiments.study import Study
from bf16lab.tasks import Task, get_task
from bf16lab.workloads import Workload


@dataclass(frozen=True)
class Setup:
    """All that the runs of one study have in common."""

    #: A name for `load_workload`, or the title of the user's own workload or of a saved study.
    workload: str
    #: "named", "own" or "saved".
    origin: str
    batch: int | None
    task: str
    device: str
    threads: int

    @classmethod
    def of_saved(cls, title: str, study: Study) -> "Setup":
        workload = study.workload
        return cls(title, "saved", None, workload.task, workload.device, study.machine.threads)

    def words(self, other: "Setup | None" = None) -> str:
        """Describe the setup in a few words. With `other`, only what differs from it."""
        parts = {
            "workload": self.workload,
            "batch": self.batch and f"batch {self.batch}",
            "task": self.task if other or get_task(self.task).title else "",
            "device": self.device if other or self.device != "cpu" else "",
            "threads": counted(self.threads, "thread"),
        }
        differing = [
            text for name, text in parts.items() if not other or getattr(other, name) != getattr(self, name)
        ]
        return ", ".join(str(text) for text in differing if text)


@dataclass(frozen=True)
class Choice:
    setup: Setup
    recipe: Recipe

    @property
    def task(self) -> Task:
        return get_task(self.setup.task)

    def with_value(self, name: str, value: Any) -> "Choice":
        if hasattr(self.setup, name):
            return replace(self, setup=replace(self.setup, **{name: value}))
        return replace(self, recipe=replace(self.recipe, **{name: value}))

    def value(self, name: str) -> Any:
        return getattr(self.setup if hasattr(self.setup, name) else self.recipe, name)

    def effective(self) -> "Choice":
        """The choice with each idle or impossible field at its default, so that no model has two names."""
        choice = self
        if self.setup.origin != "saved":
            for field in fields(Recipe):
                if why_idle(field.name, choice) or _why_impossible(
                    field.name, choice.value(field.name), choice
                ):
                    choice = choice.with_value(field.name, field.default)
        return choice


def why_idle(name: str, choice: Choice) -> str:
    """Why a control does nothing under the other settings, or an empty string."""
    recipe, training = choice.recipe, choice.task.trains
    low = recipe.precision in ("bf16", "fp16")
    if choice.setup.origin == "saved" and name in ("batch", "task", "device", "threads"):
        return "Fixed in a saved study."
    reasons = {
        "casting": not low and "Only for BF16 and FP16.",
        "keep_fp32": not low and "Only for BF16 and FP16.",
        "skip_passes": recipe.fusion not in ("fold", "graph") and "Only for fold and graph fusion.",
        "kernels": (recipe.fusion != "graph" or choice.setup.device != "cpu")
        and "Only for graph fusion on a CPU.",
        "backend": recipe.fusion != "compile" and "Only for compile.",
        "update": not (low and training) and "Only for training in BF16 or FP16.",
        "loss_scaling": not (training and recipe.precision == "fp16") and "Only for training in FP16.",
    }
    return reasons.get(name) or ""


def _why_impossible(name: str, value: Any, choice: Choice) -> str:
    if name == "precision" and hardware.support(value, choice.setup.device) == "unsupported":
        return f"{value.upper()} needs a CUDA GPU, Ampere or newer."
    if (name, value) == ("kernels", "generated"):
        return choice.recipe.why_not_generated() or ""
    if name == "fusion":
        return choice.task.why_refused(Recipe(fusion=value)) or ""
    if name == "update":
        alone = Recipe(precision=choice.recipe.precision, casting=choice.recipe.casting, update=value)
        return choice.task.why_refused(alone) or ""
    return ""


def why_disabled(name: str, value: Any, choice: Choice, workload: Workload | None) -> str:
    """Why one option cannot be chosen, or an empty string. `workload` is the chosen one, once it is loaded."""
    if choice.setup.origin == "saved":
        return ""
    if name == "task" and workload is not None:
        return get_task(value).why_unsuitable(workload) or ""
    if name == "device" and value != "cpu" and not torch.cuda.is_available():
        return "PyTorch finds no CUDA GPU on this machine."
    compilers = [os.environ["CXX"]] if "CXX" in os.environ else ["g++", "clang++", "cl"]
    if (name, value) == ("fusion", "compile") and not any(map(shutil.which, compilers)):
        return "torch.compile needs a C++ compiler: install g++ or clang++."
    return _why_impossible(name, value, choice)
