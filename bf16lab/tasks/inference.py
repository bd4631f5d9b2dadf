"""Inference: one call of the model, without gradients."""

from bf16lab.core.recipe import BEST_FP32
from bf16lab.tasks.calls import CallEvaluator
from bf16lab.tasks.ladder import ROUTES
from bf16lab.tasks.task import Task


class Inference(Task):
    name = "inference"
    about = "Time one call."
    evaluator = CallEvaluator
    ladder = (BEST_FP32, *list(ROUTES["precision first"].values())[1:])
    allows_instances = True
    tunable = True


INFERENCE = Inference()
