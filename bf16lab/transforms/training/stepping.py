"""Hooks around the step of the user's own optimizer, which schedulers go on driving."""

from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, optim
from torch.optim.sgd import sgd

from bf16lab.modes import LOW_DTYPES
from bf16lab.transforms.report import Optimization
from bf16lab.transforms.training import halves
from bf16lab.transforms.training.scaling import LossScale
from bf16lab.transforms.training.weights import Weight

_FUSED = (optim.SGD, optim.Adam, optim.AdamW, optim.Adagrad)
_SGD_OPTIONS = ("lr", "momentum", "dampening", "weight_decay", "nesterov", "maximize")
_SAVED_SCALE = "loss_scale"


def parameters_of(optimizer: optim.Optimizer) -> Iterator[Tensor]:
    return (weight for group in optimizer.param_groups for weight in group["params"])


class Stepper:
    def __init__(
        self, optimizer: optim.Optimizer, report: Optimization, scale: LossScale | None, lossy: set[Tensor]
    ) -> None:
        """`lossy` holds the plain parameters that are rounded after each step."""
        self.report, self.scale, self.lossy = report, scale, lossy
        self.undo = ExitStack()
        optimizer.register_step_pre_hook(self.before)
        optimizer.register_step_post_hook(self.after)
        if scale is not None:
            optimizer.register_state_dict_post_hook(self.save_scale)
            optimizer.register_load_state_dict_pre_hook(self.load_scale)

    def before(self, optimizer: optim.Optimizer, args: Any, kwargs: dict[str, Any]) -> Any:
        self.undo.close()  # In case the last step raised.
        closure = args[1] if len(args) > 1 else kwargs.get("closure")
        if closure is not None:
            if type(optimizer) not in _FUSED:  # It may call the closure several times, as LBFGS does.
                return None
            with torch.enable_grad():
                loss = closure()
            args, kwargs = args[:1], {**kwargs, "closure": lambda: loss}
        live = [weight for weight in parameters_of(optimizer) if weight.grad is not None]
        if self.scale is not None and not self.scale.accepts(w.grad for w in live if w.grad is not None):
            self.report.skipped_steps += 1
            for weight in live:
                self._hide(weight)
            return args, kwargs
        with torch.no_grad():
            for group in optimizer.param_groups:
                for weight in group["params"] if type(optimizer) is optim.SGD else ():
                    if type(weight) is Weight and weight.apart and weight.grad is not None:
                        _step_apart(weight, group, optimizer.state)
                        self._hide(weight)
                if self.report.recipe.update == "master" and _can_fuse(optimizer, group):
                    self.undo.callback(group.update, fused=None)
                    group["fused"] = True
        return args, kwargs

    def _hide(self, weight: Tensor) -> None:
        """Every optimizer passes over a parameter that has no gradient."""
        self.undo.callback(setattr, weight, "grad", weight.grad)
        weight.grad = None

    def after(self, optimizer: optim.Optimizer, *_: object) -> None:
        self.undo.close()
        for weight in parameters_of(optimizer):
            if type(weight) is Weight:
                weight.settle()
            elif weight in self.lossy and weight.grad is not None:
                rows = weight.grad.coalesce().indices()[0] if weight.grad.is_sparse else ...
                weight.detach()[rows] = (
                    weight.detach()[rows].to(LOW_DTYPES[self.report.recipe.precision]).float()
                )

    def save_scale(self, _: optim.Optimizer, state: dict[str, Any]) -> None:
        assert self.scale is not None
        state[_SAVED_SCALE] = self.scale.scale, self.scale.good_steps

    def load_scale(self, _: optim.Optimizer, state: dict[str, Any]) -> None:
        assert self.scale is not None
        self.scale.scale, self.scale.good_steps = state.get(_SAVED_SCALE, (self.scale.scale, 0))


def _step_apart(weight: Weight, group: dict[str, Any], states: dict[Tensor, Any]) -> None:
    """PyTorch's own SGD on a few rows at a time, so that the FP32 value never exists in full."""
    assert weight.grad is not None
    options = {name: group[name] for name in _SGD_OPTIONS}
    velocity = states[weight].get("momentum_buffer") if group["momentum"] else None
    first = velocity is None
    if first and group["momentum"]:
        velocity = states[weight]["momentum_buffer"] = torch.empty_like(weight.grad)
    piece: Any
    for piece in halves.pieces(weight.low, weight.rest, weight.grad, velocity):
        low, rest, gradient, moving = piece
        value = halves.join(low, rest, torch.empty_like(gradient))
        made = [None if first else moving]
        sgd([value], [gradient], made, foreach=False, **options)
        if first and moving is not None:
            moving.copy_(made[0])
        halves.split_(value, low, rest)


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
