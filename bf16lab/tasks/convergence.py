"""The requests of `converge`: one training run at a time, advanced a few steps per request."""

import math
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from bf16lab import hardware
from bf16lab.core import _torch, trees
from bf16lab.core.recipe import Recipe
from bf16lab.measure.step import gradient_rows, training_conditions
from bf16lab.tasks.scoring import label_count, scorable, weighted_mean
from bf16lab.tasks.steps import StepEvaluator
from bf16lab.transforms.modules.casting import cast_floats
from bf16lab.workloads import Batch

MAX_GRADIENT_NORM = 1.0


@dataclass(frozen=True)
class BeginTraining:
    """Start a run of `steps` steps, in place of any earlier one."""

    recipe: Recipe
    steps: int
    seed: int

    def run(self, evaluator: StepEvaluator) -> None:
        evaluator.in_progress = _TrainingRun(evaluator, self.recipe, self.steps, self.seed)


@dataclass(frozen=True)
class TrainUntil:
    """Advance the run, and return a row of `convergence.curves`."""

    step: int

    def run(self, evaluator: StepEvaluator) -> dict[str, Any]:
        training: _TrainingRun = evaluator.in_progress
        return training.train_until(self.step)


class _TrainingRun:
    def __init__(self, evaluator: StepEvaluator, recipe: Recipe, steps: int, seed: int) -> None:
        self.evaluator, self.device, self.seed, self.done = evaluator, evaluator.source.device, seed, 0
        self.stepping = evaluator.trainable_copy(recipe, evaluator.workload.initial_weights)
        #: It is given the run's weights, to tell which gradients should not be zero.
        self.fp32_copy = evaluator.trainable_copy(Recipe())
        self.schedule = torch.optim.lr_scheduler.LambdaLR(
            self.stepping.optimizer, lambda step: 1 - step / steps
        )
        batches = evaluator.workload.train_batches or evaluator.batches
        shuffler = torch.Generator().manual_seed(seed)
        epochs = [
            torch.randperm(len(batches), generator=shuffler) for _ in range(math.ceil(steps / len(batches)))
        ]
        self.batches = [batches[index] for index in torch.cat(epochs).tolist()]
        native = hardware.support(recipe.precision, self.device) == "native"
        self.arithmetic: Callable[[], Any] = (
            nullcontext if native or recipe.fusion == "compile" else _torch.WideMatmuls
        )

    def train_until(self, step: int) -> dict[str, Any]:
        """The shares of lost updates and flushed gradients are those of the last step."""
        losses, shares = [], {}
        while self.done < step:
            self.evaluator.check()
            batch = self.batches[self.done]
            batch = cast_floats(
                trees.map_tensors(lambda t: t.to(self.device), batch), self.evaluator.native, torch.float32
            )
            self.done += 1
            with training_conditions(self.device, self.seed + self.done), self.arithmetic():
                loss = self.stepping.forward(batch)[1]
                loss.backward()
            losses.append((loss.item(), label_count(batch)))
            dense = [
                w for w in self.stepping.model.parameters() if w.grad is not None and not w.grad.is_sparse
            ]
            torch.nn.utils.clip_grad_norm_(dense, MAX_GRADIENT_NORM)
            if self.done == step:
                shares = self._update_with_shares(batch)
            else:
                self.stepping.update()
            self.schedule.step()
        skipped = self.stepping.model.optimization.skipped_steps  # type: ignore[union-attr]
        return {
            "step": step,
            "loss": weighted_mean(losses),
            **self._evaluate(),
            **shares,
            "skipped_steps": skipped,
        }

    def _update_with_shares(self, batch: Batch) -> dict[str, float]:
        stepping, fp32_copy = self.stepping, self.fp32_copy
        report: Any = stepping.model.optimization
        fp32_copy.model.load_state_dict(stepping.model.state_dict())
        before = {name: w.detach().clone() for name, w in fp32_copy.model.named_parameters()}
        with training_conditions(self.device, self.seed + self.done):
            fp32_copy.forward(batch)[1].backward()
        gradients, skipped = stepping.gradients(), report.skipped_steps
        rows = gradient_rows(fp32_copy.gradients(), gradients)
        fp32_copy.model.zero_grad()
        stepping.update()
        if report.skipped_steps > skipped:
            return {}
        wanted = lost = 0
        for name, gradient in gradients.items():
            moving: Tensor = gradient.to_dense() != 0
            unmoved = stepping.model.get_parameter(name).detach() == before[name]
            wanted, lost = wanted + int(moving.sum()), lost + int((moving & unmoved).sum())
        flushed, nonzero = (sum(row[key] for row in rows) for key in ("flushed", "nonzero"))
        return {"lost_updates": lost / max(wanted, 1), "flushed_gradients": flushed / max(nonzero, 1)}

    def _evaluate(self) -> dict[str, float]:
        stepping, metric = self.stepping, self.evaluator.workload.metric
        modes = {module: module.training for module in stepping.model.modules()}
        stepping.model.eval()
        losses, scores = [], []
        with training_conditions(self.device), torch.no_grad(), self.arithmetic():
            for batch in scorable(self.evaluator.batches):
                self.evaluator.check()
                output, loss = stepping.forward(batch)
                losses.append((loss.item(), label_count(batch)))
                if metric is not None:
                    scores.append((float(metric(output, batch.target)), label_count(batch)))
        for module, training in modes.items():
            module.training = training
        return {"test_loss": weighted_mean(losses), "metric": weighted_mean(scores)}
