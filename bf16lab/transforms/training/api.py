"""`optimize_training`: check the request, then change the model and optimizer in place."""

import warnings
from typing import TypeVar

import torch
from torch import nn, optim
from torch.nn.parameter import is_lazy

from bf16lab import hardware
from bf16lab.core import _torch
from bf16lab.core.recipe import TRAINING_BF16, Recipe, why_not_for_training
from bf16lab.transforms.eager.plan import plan_for
from bf16lab.transforms.inference.entry import INFERENCE_ONLY
from bf16lab.transforms.modules.installing import INSTALLED
from bf16lab.transforms.training.stepping import parameters_of
from bf16lab.transforms.training.trained import Trained, trained_state

Model = TypeVar("Model", bound=nn.Module)
Optimizer = TypeVar("Optimizer", bound=optim.Optimizer)


def optimize_training(
    model: Model, optimizer: Optimizer, recipe: Recipe | None = None
) -> tuple[Model, Optimizer]:
    """Make the ordinary training loop compute in low precision, with FP32-exact updates.

    Args:
        model: The model, which is changed in place.
        optimizer: Its optimizer, which is changed in place. Call again for each further one.
        recipe: What to do. With none it is BF16 with master weights, channels-last.

    Returns:
        The same model and optimizer. `model.optimization` says what was done.
    """
    _check_arguments(model, optimizer, recipe)
    state = trained_state(model)
    chosen = recipe or (state.plan.recipe if state else TRAINING_BF16)
    if reason := why_not_for_training(chosen):
        raise ValueError(reason)
    if chosen.update == "split" and type(optimizer) is not optim.SGD:
        raise ValueError(
            f'update="split" is for torch.optim.SGD, not {type(optimizer).__name__}. Use update="master".'
        )
    if any(trained_state(module) not in (None, state) for module in model.modules()):
        raise ValueError("A part of this model is already set up for training. Pass the whole model, once.")
    if state is None:
        plan = plan_for(model, chosen, next(model.parameters()).device)
        if recipe is None and hardware.support("bf16", plan.device) != "native":
            warnings.warn(
                "BF16 is emulated on this device: training will be slower than in FP32.", stacklevel=2
            )
        state = Trained(model, plan)
    elif chosen != state.plan.recipe:
        raise ValueError(
            f"The model already trains under {state.plan.recipe!r}. copy.deepcopy(model) gives a plain one."
        )
    state.attach(optimizer)
    return model, optimizer


def _check_arguments(model: nn.Module, optimizer: optim.Optimizer, recipe: Recipe | None) -> None:
    for value, kind in ((model, nn.Module), (optimizer, optim.Optimizer), (recipe or Recipe(), Recipe)):
        if not isinstance(value, kind):
            raise TypeError(f"Expected a {kind.__name__}, not {type(value).__name__}.")
    if isinstance(model, torch.jit.ScriptModule):
        raise TypeError("Pass the model from before torch.jit, or use enable_auto_mixed_precision().")
    if _torch.uncompiled(model) is not model:
        raise TypeError('Pass the model from before torch.compile, with Recipe(..., fusion="compile").')
    if any("train" in vars(module).get(INSTALLED, ()) for module in model.modules()):
        raise ValueError(INFERENCE_ONLY)
    weights = set(model.parameters())
    if any(map(is_lazy, weights)):
        raise ValueError("The model has lazy modules. Call it once first, so that they have their weights.")
    if any(weight.dtype == torch.float64 for weight in weights):
        raise ValueError(
            "The model has FP64 weights, and updates are exact to FP32. Call model.float() first."
        )
    if weights.isdisjoint(parameters_of(optimizer)):
        raise ValueError("The optimizer holds none of this model's parameters.")
