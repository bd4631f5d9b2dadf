"""Hooks around the step of the user's own optimizer, which schedulers go on driving."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, optim

from bf16lab.core import _torch
from bf16lab.core.modes import LOW_DTYPES
from bf16lab.core.openmp import FullTeams
from bf16lab.transforms.report import Optimization
from bf16lab.transforms.training.scaling import LARGEST_SCALE, SMALLEST_SCALE, LossScale
from bf16lab.transforms.training.weights import Weight

_FUSED = (optim.SGD, optim.Adam, optim.AdamW, optim.Adagrad)
_SAVED_SCALE = "loss_scale"


def parameters_of(optimizer: optim.Optimizer) -> Iterator[Tensor]:
    return (weight for group in optimizer.param_groups for weight in group["params"])


class Stepper:
    def __init__(
        self, optimizer: optim.Optimizer, report: Optimization, scale: LossScale | None, lossy: set[Tensor]
    ) -> None:
        """`lossy` holds the parameters that are rounded after each step."""
        self.report, self.scale, self.lossy = report, scale, lossy
        self.low = LOW_DTYPES.get(report.recipe.precision)
        self.fuses = self.low is not None and report.recipe.update == "master"
        self.undo = ExitStack()
        optimizer.register_step_pre_hook(self.before)
        optimizer.register_step_post_hook(self.after)
        if scale is not None:
            optimizer.register_state_dict_post_hook(self.save_scale)
            optimizer.register_load_state_dict_pre_hook(self.load_scale)

    def before(self, optimizer: optim.Optimizer, args: Any, kwargs: dict[str, Any]) -> Any:
        self.undo.close()  # In case the last step raised.
        closure = args[1] if len(args) > 1 else kwargs.get("closure")
        self.undo.enter_context(FullTeams())  # Some optimizers multiply matrices, as Muon does.
        if closure is not None:
            if type(optimizer) not in _FUSED:  # It may call the closure several times, as LBFGS does.
                return args[:1], {**kwargs, "closure": partial(self._evaluate, optimizer, closure)}
            with torch.enable_grad():
                loss = closure()
            args, kwargs = args[:1], {**kwargs, "closure": lambda: loss}
        with _torch.plain_dispatch():
            if self._overflowed(optimizer):
                self._skip(optimizer)
                return args, kwargs
            for group in optimizer.param_groups:
                if self.fuses and _can_fuse(optimizer, group):
                    self.undo.callback(group.update, fused=None)
                    group["fused"] = True
        return args, kwargs

    def _overflowed(self, optimizer: optim.Optimizer) -> bool:
        gradients = (weight.grad for weight in parameters_of(optimizer) if weight.grad is not None)
        return self.scale is not None and not self.scale.accepts(gradients)

    def _skip(self, optimizer: optim.Optimizer) -> None:
        self.report.skipped_steps += 1
        for weight in parameters_of(optimizer):
            self._hide(weight)

    def _evaluate(self, optimizer: optim.Optimizer, closure: Callable[[], Any]) -> Any:
        """Call the closure in the middle of a step, again with a lower scale for as long as it overflows."""
        if self.scale is None:
            return closure()
        loss, before = closure(), self.scale.scale
        while self._overflowed(optimizer):
            if self.scale.scale <= SMALLEST_SCALE:  # The scale was not the cause.
                self.scale.scale = before
                self.report.skipped_steps += 1
                optimizer.zero_grad()
                break
            optimizer.zero_grad()
            loss = closure()
        return loss

    def _hide(self, weight: Tensor) -> None:
        """Every optimizer passes over a parameter that has no gradient."""
        self.undo.callback(setattr, weight, "grad", weight.grad)
        weight.grad = None

    def after(self, optimizer: optim.Optimizer, *_: object) -> None:
        self.undo.close()
        for weight in parameters_of(optimizer):
            if weight in self.lossy and weight.grad is not None:
                rows = weight.grad.coalesce().indices()[0] if weight.grad.is_sparse else ...
                weight.detach()[rows] = weight.detach()[rows].to(self.low).float()
            if type(weight) is Weight:
                weight.refresh()

    def save_scale(self, _: optim.Optimizer, state: dict[str, Any]) -> None:
        assert self.scale is not None
        state[_SAVED_SCALE] = self.scale.scale, self.scale.good_steps

    def load_scale(self, _: optim.Optimizer, state: dict[str, Any]) -> None:
        assert self.scale is not None
        scale, self.scale.good_steps = state.get(_SAVED_SCALE, (self.scale.scale, 0))
        self.scale.scale = min(scale, LARGEST_SCALE)


def _can_fuse(optimizer: optim.Optimizer, group: dict[str, Any]) -> bool:
    """The fused kernels walk memory without looking at strides, and want a state for all weights or none."""
    chosen = group.get("fused") is not None or group.get("foreach") is not None
    if type(optimizer) not in _FUSED or chosen or group.get("differentiable") or group.get("capturable"):
        return False
    stateful = set()
    for weight in group["params"]:
        if weight.grad is None:
            continue
        if weight.grad.is_sparse or weight.dtype != torch.float32:
            return False
        state = {k: v for k, v in optimizer.state.get(weight, {}).items() if isinstance(v, Tensor)}
        stateful.add(bool(state))
        if not (weight.is_cpu or (weight.is_cuda and type(optimizer) is not optim.Adagrad)):
            return False
        if "step" in state:
            optimizer.state[weight]["step"] = state.pop("step").to(weight.device)
        tensors = [weight, weight.grad, *state.values()]
        formats = (torch.contiguous_format, torch.channels_last, torch.channels_last_3d)
        if not any(all(tensor.is_contiguous(memory_format=form) for tensor in tensors) for form in formats):
            return False
    return len(stateful) == 1 or (len(stateful) == 2 and type(optimizer) is not optim.SGD)
