"""What the worker is asked about any task. tuning.py and convergence.py hold the requests for one task only."""

from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, TypeVar

from bf16lab.core.recipe import Recipe
from bf16lab.hardware import Machine, probe_hardware
from bf16lab.tasks.evaluator import Evaluator, Fields

Result_co = TypeVar("Result_co", covariant=True)


class Request(Protocol[Result_co]):
    """A frozen dataclass that is sent to the worker. What `run` returns there is sent back."""

    def run(self, evaluator: Any) -> Result_co: ...


class Description(NamedTuple):
    device: str
    #: The error of one FP32 run against another.
    noise: float
    notes: list[str]
    machine: Machine


@dataclass(frozen=True)
class Describe:
    """What holds for the workload and the machine under every recipe."""

    def run(self, evaluator: Evaluator) -> Description:
        notes = [*evaluator.workload.notes, *evaluator.source.notes, *evaluator.notes()]
        if noise := evaluator.noise:
            notes.append(
                f"Two FP32 runs differ by {noise:.2g}, as the model draws random numbers or keeps state. "
                "An error of that size is not due to the recipe."
            )
        return Description(str(evaluator.source.device), noise, notes, probe_hardware())


@dataclass(frozen=True)
class MeasureSpeed:
    recipe: Recipe
    baseline: Recipe
    #: With None, the recipe is set up and scored on the example, and not timed.
    time_limit: float | None

    def run(self, evaluator: Evaluator) -> Fields:
        return evaluator.speed(self.recipe, self.baseline, self.time_limit)


@dataclass(frozen=True)
class ScoreBatches:
    recipe: Recipe
    seconds: float

    def run(self, evaluator: Evaluator) -> Fields:
        return evaluator.scores(self.recipe, self.seconds)


@dataclass(frozen=True)
class ProfileOps:
    recipe: Recipe

    def run(self, evaluator: Evaluator) -> Fields:
        return evaluator.ops(self.recipe)


@dataclass(frozen=True)
class MeasureLayerErrors:
    recipe: Recipe

    def run(self, evaluator: Evaluator) -> Fields:
        return evaluator.errors(self.recipe)
