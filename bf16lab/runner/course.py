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
from bf16lab.measure.step import Stepping, gradient_rows, training_conditions
from bf16lab.runner.scoring import label_count, scorable, weighted_mean
from bf16lab.runner.training import TrainingBench
from bf16lab.transforms.modules.casting import cast_floats
from bf16lab.workloads import Batch

MAX_GRADIENT_NORM = 1.0


@dataclass
class _Run:
    stepping: Stepping
    #: A model in FP32, which is given the run's weights to tell which gradients should not be zero.
    witness: Stepping
    schedule: Any
    order: list[int]
    seed: int
    arithmetic: Callable[[], Any]
    done: int = 0


class CourseBench(TrainingBench):
    run: _Run

    def begin(self, recipe: Recipe, steps: int, seed: int) -> None:
        stepping = self._stepping(recipe, self.workload.initial_weights)
        schedule = torch.optim.lr_scheduler.LambdaLR(stepping.optimizer, lambda step: 1 - step / steps)
        count, shuffler = (
            len(self.workload.train_batches or self.batches),
            torch.Generator().manual_seed(seed),
        )
        epochs = [torch.randperm(count, generator=shuffler) for _ in range(math.ceil(steps / count))]
        native = hardware.support(recipe.precision, self.source.device) == "native"
        arithmetic = nullcontext if native or recipe.fusion == "compile" else _torch.WideMatmuls
        self.run = _Run(
            stepping, self._stepping(Recipe()), schedule, torch.cat(epochs).tolist(), seed, arithmetic
        )

    def train_until(self, step: int) -> dict[str, Any]:
        """A row of `convergence.curves`. The shares are those of the last step."""
        run, losses, shares = self.run, [], {}
        while run.done < step:
            self.check()
            batch = (self.workload.train_batches or self.batches)[run.order[run.done]]
            batch = cast_floats(
                trees.map_tensors(lambda t: t.to(self.source.device), batch), self.native, torch.float32
            )
            run.done += 1
            with training_conditions(self.source.device, run.seed + run.done), run.arithmetic():
                loss = run.stepping.forward(batch)[1]
                loss.backward()
            losses.append((loss.item(), label_count(batch)))
            dense = [
                w for w in run.stepping.model.parameters() if w.grad is not None and not w.grad.is_sparse
            ]
            torch.nn.utils.clip_grad_norm_(dense, MAX_GRADIENT_NORM)
            if run.done == step:
                shares = self._watched_update(batch)
            else:
                run.stepping.update()
            run.schedule.step()
        skipped = run.stepping.model.optimization.skipped_steps  # type: ignore[union-attr]
        return {
            "step": step,
            "loss": weighted_mean(losses),
            **self._evaluate(),
            **shares,
            "skipped_steps": skipped,
        }

    def _watched_update(self, batch: Batch) -> dict[str, float]:
        stepping, witness = self.run.stepping, self.run.witness
        report: Any = stepping.model.optimization
        witness.model.load_state_dict(stepping.model.state_dict())
        before = {name: w.detach().clone() for name, w in witness.model.named_parameters()}
        with training_conditions(self.source.device, self.run.seed + self.run.done):
            witness.forward(batch)[1].backward()
        gradients, skipped = stepping.gradients(), report.skipped_steps
        rows = gradient_rows(witness.gradients(), gradients)
        witness.model.zero_grad()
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
        stepping, metric = self.run.stepping, self.workload.metric
        modes = {module: module.training for module in stepping.model.modules()}
        stepping.model.eval()
        losses, scores = [], []
        with training_conditions(self.source.device), torch.no_grad(), self.run.arithmetic():
            for batch in scorable(self.batches):
                self.check()
                output, loss = stepping.forward(batch)
                losses.append((loss.item(), label_count(batch)))
                if metric is not None:
                    scores.append((float(metric(output, batch.target)), label_count(batch)))
        for module, training in modes.items():
            module.training = training
        return {"test_loss": weighted_mean(losses), "metric": weighted_mean(scores)}
