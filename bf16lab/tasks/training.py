"""Training: one step of forward, backward and update."""

from dataclasses import replace
from operator import attrgetter

from bf16lab.core.recipe import TRAINING_BF16, Recipe, why_not_for_training
from bf16lab.measure.step import PHASES
from bf16lab.tasks.ladder import ROUTES
from bf16lab.tasks.steps import StepEvaluator
from bf16lab.tasks.task import Column, Task
from bf16lab.workloads import Workload


class Training(Task):
    name = "training"
    about = "Time forward, backward and update."
    title = "Training"
    evaluator = StepEvaluator
    phases = PHASES
    columns = (Column("gradient_error", attrgetter("gradient_error"), digits=2, is_error=True),)
    best_fp32 = Recipe(layout="channels_last")
    best_bf16 = TRAINING_BF16
    ladder = (best_fp32, *list(ROUTES["precision first"].values())[1:4], replace(best_bf16, update="split"))
    trains = True

    def code(self, recipe: Recipe) -> str:
        call = f"model, optimizer = optimize_training(model, optimizer, {recipe!r})"
        return f"from bf16lab import Recipe, optimize_training\n\n{call}"

    def why_refused(self, recipe: Recipe) -> str | None:
        return why_not_for_training(recipe)

    def why_unsuitable(self, workload: Workload) -> str | None:
        if workload.loss is not None:
            return None
        return (
            f"Training needs a loss, and {workload.name} has no loss to train with. "
            "Give Workload(model, args, target=labels, loss=lambda output, target: ...)."
        )

    def recommends(self, recipe: Recipe) -> bool:
        """Speed is no reason to choose a recipe that does not learn as FP32 does."""
        return recipe.update != "plain"


TRAINING = Training()
