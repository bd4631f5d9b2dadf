"""What is installed on a model so that it trains in a recipe."""

import threading
from functools import partial
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor, nn, optim

from bf16lab.core.modes import Float32Math
from bf16lab.core.openmp import FullTeams, is_restricted
from bf16lab.core.recipe import Recipe
from bf16lab.transforms.eager.backward import Setting
from bf16lab.transforms.eager.conversion import operand_ids
from bf16lab.transforms.eager.layout import channels_last_format
from bf16lab.transforms.eager.operators import OperatorMode, call_in_mode
from bf16lab.transforms.eager.plan import Plan
from bf16lab.transforms.inference import compiled
from bf16lab.transforms.modules.boundary import Boundary, Entry
from bf16lab.transforms.modules.casting import Forward, cast_floats, in_fp32
from bf16lab.transforms.modules.inspection import own_tensors, python_modules
from bf16lab.transforms.modules.installing import INSTALLED, install, without_installed
from bf16lab.transforms.report import Optimization
from bf16lab.transforms.training.calls import call_for_training
from bf16lab.transforms.training.scaling import LossScale, ScaledProducts
from bf16lab.transforms.training.shortcuts import Shortcuts
from bf16lab.transforms.training.stepping import Stepper
from bf16lab.transforms.training.weights import Weight

_STATE = "_bf16lab_trained"


def trained_state(model: nn.Module) -> "Trained | None":
    return vars(model).get(_STATE) if _STATE in vars(model).get(INSTALLED, ()) else None


class Trained:
    """What `optimize_training` installs on a model: its boundary, and what its optimizers share."""

    def __init__(self, model: nn.Module, plan: Plan) -> None:
        recipe = plan.recipe
        self.plan, self.report = plan, Optimization.of(recipe, plan.device)
        self.compiling = recipe.fusion == "compile"
        if self.compiling:
            compiled.require_backend(recipe.backend)
        self.optimizers = WeakSet[optim.Optimizer]()
        self.scale = LossScale() if recipe.precision == "fp16" and recipe.loss_scaling else None
        device, tf32 = plan.device.type, recipe.precision == "tf32"
        self.boundary = Boundary(device_type=device, autocast=plan.low, tf32=tf32, low=plan.low)
        # OpenMP's settings are a thread's own, and another device's backward has its own thread.
        self.backward_settings: list[Setting] = [partial(Float32Math, device, tf32)]
        if plan.device.type == "cpu":
            self.backward_settings.append(FullTeams)
        self.inside: set[int] = set()  # The threads that are in a call.
        modules = python_modules(model)
        if any(w.is_floating_point() and w.dtype != torch.float32 for w in model.parameters()):
            model.float()
            self.report.note("The model arrived in 16 bits. It now has FP32 weights, and returns FP32.")
        spatial = any(weight.ndim > 3 for weight in model.parameters())
        self.channels_last = plan.channels_last and spatial and not self.compiling
        if plan.full and self.scale is not None:
            self.report.note("Outputs stay FP32, as under precast: their gradients would underflow in FP16.")
        lowered = [module for path, module in modules.items() if path not in plan.kept]
        weights = {w for module in lowered for w in module.parameters(recurse=False) if plan.low is not None}
        weights -= {w for path in plan.kept for w in model.get_submodule(path).parameters(recurse=False)}
        self.lossy: set[Tensor] = set(weights) if recipe.update == "plain" else set()
        if self.compiling and plan.low is not None:
            self.report.note("The compiled graph reads FP32 weights, and converts each once a call.")
        elif recipe.casting != "autocast":
            self._adopt(model, weights)
        for path, module in modules.items():
            self._enclose(path, module)
        install(model, "optimization", self.report)
        if self.compiling:
            entry: Any = model.forward
            entry.inner = compiled.CompiledForTraining(entry.inner, recipe.backend)
        self.call = torch.compiler.disable(self._call)

    def _mode(self) -> OperatorMode | None:
        plan = self.plan
        if self.scale is not None:
            return ScaledProducts(self.channels_last, self.scale, plan.device.type)
        if plan.low is None:
            return OperatorMode(channels_last=True) if self.channels_last else None
        stock = plan.recipe.casting == "autocast" or self.compiling
        return (OperatorMode if stock else Shortcuts)(self.channels_last)

    def _adopt(self, model: nn.Module, weights: set[nn.Parameter]) -> None:
        operands = operand_ids(model, self.plan, precast=True, relaid=False)
        for weight in weights:
            if id(weight) in operands and type(weight) is nn.Parameter and self.plan.low is not None:
                layout = channels_last_format(weight) if self.plan.channels_last else torch.preserve_format
                if weight in self.lossy and weight.requires_grad:
                    weight.detach().copy_(weight.detach().to(self.plan.low))
                Weight.adopt(weight, self.plan.low, layout, keeps_copy=self.plan.recipe.update == "master")

    def _enclose(self, path: str, module: nn.Module) -> None:
        plan = self.plan
        kept = plan.low is not None and path in plan.kept
        if plan.low is not None and kept:
            install(module, "forward", in_fp32(module.forward, plan.low, plan.device.type))
        elif plan.full and self.scale is None and own_tensors(module):
            install(module, "forward", partial(_with_low_output, module.forward, plan.low))
        if not path or (plan.recipe != Recipe() and not kept):
            install(module, "forward", TrainingEntry(module, self))
        install(module, _STATE, self)
        # A copy, in memory or on disk, is the plain FP32 model.
        install(module, "__getstate__", partial(without_installed, module))

    def attach(self, optimizer: optim.Optimizer) -> None:
        if optimizer in self.optimizers:
            return
        self.optimizers.add(optimizer)
        for state in optimizer.state.values():
            state.update(
                cast_floats(cast_floats(state, torch.bfloat16, torch.float32), torch.float16, torch.float32)
            )
        if self.plan.low is not None or is_restricted():
            Stepper(optimizer, self.report, self.scale, self.lossy)

    def _call(self, forward: Forward, args: Any, kwargs: dict[str, Any]) -> Any:
        mode, thread = self._mode(), threading.get_ident()
        self.inside.add(thread)
        try:
            in_mode = partial(call_in_mode, mode, forward)
            return call_for_training(self.boundary, mode, in_mode, (args, kwargs), self.backward_settings)
        finally:
            self.inside.discard(thread)

    def __deepcopy__(self, memo: dict[int, Any]) -> None:
        """Parametrized modules copy their attributes themselves."""


class TrainingEntry(Entry):
    def __init__(self, module: nn.Module, trained: Trained) -> None:
        super().__init__(module)
        self.trained = trained

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        trained = self.trained
        if trained.compiling if torch.compiler.is_compiling() else threading.get_ident() in trained.inside:
            return self.inner(*args, **kwargs)
        return trained.call(self.inner, args, kwargs)


def _with_low_output(forward: Forward, low: Any, /, *args: Any, **kwargs: Any) -> Any:
    return cast_floats(forward(*args, **kwargs), torch.float32, low)
