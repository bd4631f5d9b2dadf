"""Train one workload from one seed under several recipes, and see what each loses."""

import sys
import threading
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import pandas as pd
import torch

from bf16lab.core.display import Card, Displayed
from bf16lab.core.errors import CancelledError, TrialError
from bf16lab.core.messages import figure, require_count
from bf16lab.core.progress import Progress, reporting
from bf16lab.core.recipe import Recipe, as_recipes
from bf16lab.runner import Session, Settings
from bf16lab.study.records import coverage
from bf16lab.tasks import TRAINING
from bf16lab.tasks.convergence import BeginTraining, TrainUntil
from bf16lab.tasks.scoring import scorable
from bf16lab.workloads import Workload, load_workload

REGIMES = (
    Recipe(),
    Recipe(precision="bf16"),
    Recipe(precision="bf16", update="split"),
    Recipe(precision="bf16", update="plain"),
    Recipe(precision="fp16"),
    Recipe(precision="fp16", loss_scaling=False),
)
_COLUMNS = [
    "recipe",
    "step",
    "loss",
    "test_loss",
    "metric",
    "lost_updates",
    "flushed_gradients",
    "skipped_steps",
]
_POINTS = 16


@dataclass(frozen=True, repr=False, eq=False)
class Convergence(Displayed):
    """The result of `converge`."""

    name: str
    #: The name of the workload's metric, or "".
    metric: str
    steps: int
    rows: list[dict[str, Any]]
    #: Each recipe that was begun, with the reason if it did not finish.
    problems: dict[str, str]
    notes: list[str]

    @cached_property
    def curves(self) -> pd.DataFrame:
        """A row for each recipe at each of some evenly spaced steps."""
        return pd.DataFrame(self.rows, columns=_COLUMNS).astype(dict.fromkeys(_COLUMNS[1:], float))

    @cached_property
    def summary(self) -> pd.DataFrame:
        """A row for each recipe: its last values, and the two shares averaged over the run."""
        shares = ["lost_updates", "flushed_gradients"]
        table = self.curves.drop_duplicates("recipe", keep="last").set_index("recipe")
        table[shares] = self.curves.groupby("recipe")[shares].mean()
        table = table.reindex(list(self.problems)).assign(notes=list(self.problems.values()))
        table.insert(0, "status", ["failed" if problem else "ok" for problem in self.problems.values()])
        return table.reset_index()

    def plot(self) -> Any:
        """Return a figure of the losses and the metric, above what rounding took away."""
        from bf16lab import plots  # Here, so that a run in a script does not load plotly.

        return plots.convergence(self.curves, self.metric, self.steps)

    def _card(self) -> Card:
        rows = [
            ["recipe", "loss", "test loss", self.metric, "updates lost", "gradients flushed", "steps skipped"]
        ]
        for row in list[Any](self.summary.dropna(subset="step").itertuples()):
            losses = (figure(value, 4) or "NaN" for value in (row.loss, row.test_loss))
            shares = (f"{share:.2%}" for share in (row.lost_updates, row.flushed_gradients))
            rows.append([row.recipe, *losses, figure(row.metric, 4), *shares, f"{row.skipped_steps:.0f}"])
        failures = [f"{label} failed: {problem}" for label, problem in self.problems.items() if problem]
        return Card(f"{self.name}, {self.steps} steps from one seed", rows, notes=[*self.notes, *failures])


def converge(
    workload: Workload | str = "digits",
    recipes: Iterable[Recipe] | Recipe = REGIMES,
    *,
    steps: int = 160,
    seed: int = 0,
    live: bool = True,
    device: str | torch.device | None = None,
    threads: int | None = None,
    progress: Progress | bool = True,
    cancel: threading.Event | None = None,
    on_update: Callable[[Convergence], None] | None = None,
) -> Convergence:
    """Train under each recipe from the same weights, on the same batches, in the worker.

    Gradients are clipped to norm 1, and the learning rate falls linearly to zero.

    Args:
        workload: A `Workload` with a loss, or a name for `load_workload`.
        recipes: One recipe or several. By default FP32, three kinds of BF16 update, and FP16 with and without
            scaling.
        steps: The optimizer steps of each run.
        seed: Decides the order of the batches, dropout, and a named workload's weights.
        live: In a notebook, whether to draw the curves as they grow.
        device: "cpu" or a CUDA device. By default, where the model is.
        threads: CPU threads for one call. By default, as many as torch uses here.
        progress: Whether to show a bar, or a function of the share that is done and of what is running.
        cancel: Set it from another thread to stop early and keep what is finished.
        on_update: Called with the result so far at each point of a curve.

    Returns:
        The curves and their summary. A recipe that fails is a row with its reason.
    """
    require_count("steps", steps)
    chosen = list(dict.fromkeys(as_recipes(recipes)))
    workload = load_workload(workload, seed=seed) if isinstance(workload, str) else workload
    marks = sorted({max(1, round(steps * (point + 1) / _POINTS)) for point in range(_POINTS)})
    draw = _LivePlot(live and "ipykernel" in sys.modules)
    session = Session(workload, Settings(device, threads, task=TRAINING.name), cancel)
    with reporting(progress) as report, session:
        notes = [*session.notes]
        if not workload.train_batches:
            notes.append(
                "The workload has no train_batches, so it is tested on the batches that it trains on."
            )
        tested = sum(batch.samples for batch in scorable(workload.all_batches))
        if tested < workload.samples:
            notes.append(f"The test is on {coverage(tested, workload.samples)}: the others have no labels.")
        result = Convergence(workload.name, workload.metric_name or "", steps, [], {}, notes)
        for index, recipe in enumerate(chosen):
            result = replace(result, problems={**result.problems, recipe.label: ""})
            try:
                session.request(BeginTraining(recipe, steps, seed))
                for mark in marks:
                    report((index + mark / steps) / len(chosen), f"training {recipe.label}")
                    row = {"recipe": recipe.label, **session.request(TrainUntil(mark))}
                    result = replace(result, rows=[*result.rows, row])
                    draw(result, pause=0.7)
                    if on_update is not None:
                        on_update(result)
            except (TrialError, CancelledError) as error:
                if recipe == Recipe() and isinstance(error, TrialError):
                    raise
                result = replace(result, problems={**result.problems, recipe.label: str(error)})
    draw(result, pause=0)
    return result


class _LivePlot:
    def __init__(self, visible: bool) -> None:
        self.visible, self.drawn_at = visible, 0.0
        self.handle: Any = None

    def __call__(self, result: Convergence, pause: float) -> None:
        if self.visible and time.monotonic() >= self.drawn_at + pause:
            self.handle = result.plot().show_in(self.handle)
            self.drawn_at = time.monotonic()
