"""All that the rest of the package knows about a task."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

from bf16lab.core.recipe import BEST_BF16, BEST_FP32, Recipe
from bf16lab.tasks.evaluator import Evaluator
from bf16lab.workloads import Workload


class Measured(Protocol):
    """The fields of a study's `Trial` that a column may read."""

    @property
    def phases_ms(self) -> Mapping[str, float]: ...
    @property
    def gradient_error(self) -> float: ...


@dataclass(frozen=True)
class Column:
    """A column that a task adds to `study.summary`, and to the printed table."""

    name: str
    #: Its value for a trial, which is NaN where nothing was measured.
    read: Callable[[Measured], float]
    #: The significant digits that are printed.
    digits: int = 3
    #: Whether it is an error, which must be finite for a recipe to be recommended.
    is_error: bool = False


class Task(Protocol):
    """Something to do with a model, which can be timed and scored. Subclass it to get the defaults."""

    #: As in `compare(task=name)`, and in saved studies.
    name: str
    #: What is timed, as a sentence for the dashboard.
    about: str
    #: The word before a workload's name in a study's heading. With none, headings leave the task out.
    title: str = ""
    #: Calls, times and scores the model, in the worker.
    evaluator: type[Evaluator]
    #: The parts of one timed call, in order. Each gets a column in the summary, such as `forward_ms`.
    phases: Sequence[str] = ()
    columns: Sequence[Column] = ()
    #: The recipes that `compare` measures when it is given none.
    ladder: Sequence[Recipe] = (BEST_FP32, BEST_BF16)
    #: The recipes that are usually the fastest in each precision.
    best_fp32: Recipe = BEST_FP32
    best_bf16: Recipe = BEST_BF16
    #: Whether it updates weights, so that a recipe's `update` and `loss_scaling` apply.
    trains: bool = False
    #: Whether `instances=` applies to it, and whether the answer of `tune` does.
    allows_instances: bool = False
    tunable: bool = False

    def code(self, recipe: Recipe) -> str:
        """The lines that a user pastes to apply the recipe."""
        return recipe.code

    def why_refused(self, recipe: Recipe) -> str | None:
        """The reason that the recipe cannot apply to this task, if there is one."""
        return None

    def why_unsuitable(self, workload: Workload) -> str | None:
        """What the workload lacks for this task, if anything."""
        return None

    def recommends(self, recipe: Recipe) -> bool:
        """Whether a study may name the recipe as the one to use, if it is the fastest."""
        return True
