"""Time training steps, and score their outputs and gradients."""

import math
import time
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from torch import Tensor, nn

from bf16lab.core import trees
from bf16lab.core.messages import brief
from bf16lab.core.recipe import Recipe
from bf16lab.measure import memory
from bf16lab.measure.layers import layer_errors
from bf16lab.measure.profile import profile_with_memory
from bf16lab.measure.step import Stepping, gradient_rows, total_error, training_conditions
from bf16lab.measure.timing import Clock, time_pair
from bf16lab.tasks.evaluator import Evaluator, Fields
from bf16lab.tasks.scoring import Scores, Weighted, scorable, weighted_mean
from bf16lab.tasks.variants import Variant, VariantCache
from bf16lab.transforms import optimize_training
from bf16lab.transforms.inference.applying import apply_recipe
from bf16lab.transforms.modules.copying import copy_module_tree
from bf16lab.transforms.modules.inspection import ScriptedModel
from bf16lab.transforms.training.trained import trained_state
from bf16lab.workloads import Batch


@dataclass
class _StepVariant(Variant):
    stepping: Stepping
    #: The errors of the output and the gradients.
    scores: dict[str, Any]


@dataclass(frozen=True)
class _Reference:
    output: Any
    gradients: dict[str, Tensor]
    #: Whether it ran without dropout, whose masks differ between layouts and compilers.
    without_dropout: bool
    noise: float


class StepEvaluator(Evaluator):
    needs_gradients = True

    def set_up(self) -> None:
        self.variants = VariantCache(self._build, self.source.device, shares_weights=False)

    @property
    def noise(self) -> float:
        return self._reference.noise

    def trainable_copy(self, recipe: Recipe, weights: dict[str, Tensor] | None = None) -> Stepping:
        """A copy of the model in train mode, or in the user's own modes if it was training already."""
        workload = self.workload
        assert workload.loss is not None
        with training_conditions(self.source.device):
            model = copy_module_tree(self.source.model, lambda tensor: tensor.detach().clone()).train()
            if workload.model.training and not isinstance(model, ScriptedModel):
                modes = {path: m.training for path, m in workload.model.named_modules()}
                for path, module in model.named_modules():
                    module.training = modes.get(path, True)
            if weights is not None:
                model.load_state_dict(weights)
            trainable = [weight for weight in model.parameters() if weight.requires_grad]
            if not trainable:
                raise ValueError(
                    "No parameter of the model requires a gradient, so there is nothing to train."
                )
            model, optimizer = optimize_training(model, workload.optimizer(trainable), recipe)
        return Stepping(model, optimizer, workload.loss, self.source.device)

    def _backward(
        self, stepping: Stepping, without_dropout: bool, seed: int = 0, batch: Batch | None = None
    ) -> tuple[Any, dict[str, Tensor]]:
        """The output and gradients for a batch or the example, once the loss scale is low enough for them."""
        model, state = stepping.model, trained_state(stepping.model)
        modes = {module: module.training for module in model.modules()}
        for module in modes if without_dropout else ():
            module.training &= hasattr(module, "running_mean")
        try:
            while True:
                self.check()
                with training_conditions(self.source.device, seed):
                    output, loss = stepping.forward(batch or self.batches[0])
                    loss.backward()
                gradients, scale = stepping.gradients(), state and state.scale
                model.zero_grad()
                if not scale or not loss.isfinite() or scale.scale <= 1 or scale.accepts(gradients.values()):
                    return trees.map_tensors(Tensor.detach, output), gradients
        finally:
            model.zero_grad()
            for module, training in modes.items():
                module.training = training

    @cached_property
    def _reference(self) -> _Reference:
        for without_dropout in (False, True):
            output, gradients = self._backward(self.trainable_copy(Recipe()), without_dropout)
            again = self._backward(self.trainable_copy(Recipe()), without_dropout, seed=1)[1]
            if (noise := total_error(gradient_rows(gradients, again))) < 1e-5:
                return _Reference(output, gradients, without_dropout, 0.0)
        return _Reference(output, gradients, without_dropout, noise)

    def notes(self) -> list[str]:
        if self._reference.without_dropout:
            return ["Steps are timed with dropout on; errors are measured with it off."]
        return []

    def _build(self, recipe: Recipe) -> _StepVariant:
        reference, start = self._reference, time.perf_counter()
        stepping = self.trainable_copy(recipe)
        output, gradients = self._backward(stepping, reference.without_dropout)
        seconds = time.perf_counter() - start
        rows = gradient_rows(reference.gradients, gradients)
        scores = self._scored(reference.output, output) | {
            "gradients": rows,
            "gradient_error": total_error(rows),
        }
        del output, gradients
        for group in stepping.optimizer.param_groups:
            group["lr"] = 0.0  # The same work, on weights that stay where they were.
        self._clock(stepping, [])()
        held = memory.held_bytes(stepping.model, list(stepping.optimizer.state.values()))
        return _StepVariant(stepping.model, seconds, held, stepping, scores)

    def _clock(self, stepping: Stepping, phases: list[list[float]]) -> Clock:
        def clock() -> float:
            self.check()
            with training_conditions(self.source.device):
                phases.append(stepping.timed(self.batches[0]))
            return sum(phases[-1])

        return clock

    def speed(self, recipe: Recipe, baseline: Recipe, time_limit: float | None) -> Fields:
        against, variant = self.variants[baseline], self.variants[recipe]
        report: Any = variant.model.optimization
        result: Fields = variant.scores | {
            "setup_s": variant.setup_s,
            "notes": variant.scores["notes"] + report.notes,
        }
        phases: list[list[float]] = []
        clock, skipped = self._clock(variant.stepping, phases), report.skipped_steps
        if time_limit is not None:
            self._record_timing(result, time_pair(self._clock(against.stepping, []), clock, time_limit))
        result["phases_ms"] = self._phase_medians(clock, phases)
        if skipped := report.skipped_steps - skipped:
            result["notes"].append(f"{skipped} of {len(phases)} timed steps overflowed, and made no update.")
        if recipe.update == "plain":
            result["notes"].append("With no master weights, small updates are lost: see converge().")
        return result

    def scores(self, recipe: Recipe, seconds: float) -> Fields:
        """The errors of the output and the gradients over all labelled batches, or as many as time allows."""
        if len(self.batches) == 1:
            return {}  # They came with the speed.
        baseline, variant = self._with_first_buffers(Recipe()), self._with_first_buffers(recipe)
        without_dropout, deadline = self._reference.without_dropout, time.monotonic() + seconds
        scores, gradient_errors = Scores(None), Weighted()
        for batch in scorable(self.batches):
            if scores.errors and time.monotonic() > deadline:
                break
            index = self.batches.index(batch)
            try:
                expected = self._backward(baseline, without_dropout, batch=batch)
            except Exception as error:  # A batch norm refuses a last batch of one sample.
                self.check()
                scores.notes.append(f"Batch {index} is left out, as FP32 raised {brief(error)}")
                continue
            try:
                actual = (
                    expected if variant is baseline else self._backward(variant, without_dropout, batch=batch)
                )
            except Exception as error:
                self.check()
                scores.add_failure(batch, f"Batch {index}, which FP32 answers, raised {brief(error)}")
                gradient_errors.append((math.inf, batch.samples))
                break
            scores.add(batch, expected[0], actual[0])
            gradient_errors.append((total_error(gradient_rows(expected[1], actual[1])), batch.samples))
            del expected, actual
        return scores.fields() | {"gradient_error": weighted_mean(gradient_errors)}

    def _with_first_buffers(self, recipe: Recipe) -> Stepping:
        """A recipe's model with its first buffers. The timed steps have moved those, but not the weights."""
        stepping = self.variants[recipe].stepping
        first = dict(self.source.model.named_buffers())
        for name, buffer in stepping.model.named_buffers():
            if name in first and first[name].shape == buffer.shape:
                buffer.data = first[name].to(buffer.dtype, copy=True)
        return stepping

    def ops(self, recipe: Recipe) -> Fields:
        variant = self.variants[recipe]
        return profile_with_memory(variant.model, self._clock(variant.stepping, []), variant.held_bytes)

    def errors(self, recipe: Recipe) -> Fields:
        """The forward's error by layer, in eval mode. The gradients' comes with the speed."""
        if self.noise:
            return {}
        model: nn.Module = apply_recipe(self.source, replace(recipe, fusion="none"))
        return {"errors": layer_errors(model, self.source, self.check)}
