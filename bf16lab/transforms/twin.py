"""Copies of a module tree, with control over what happens to its tensors."""

import copy
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from types import CellType, FunctionType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from bf16lab import _torch
from bf16lab.transforms.hollow import ORIGINAL, value_if_hollow
from bf16lab.trees import parts

#: The attribute under which a module lists what was installed on it, with what each entry replaced.
INSTALLED = "_bf16lab_installed"
_NOTHING = ...
_ATOMS = (type(None), bool, int, float, str)


def install(module: nn.Module, name: str, value: Any) -> None:
    """Set an attribute on this one instance. Twins of the module will not have it."""
    attributes = vars(module)
    attributes.setdefault(INSTALLED, {}).setdefault(name, attributes.get(name, _NOTHING))
    attributes[name] = value


def own_attributes(module: nn.Module) -> dict[str, Any]:
    """A module's attributes as they were before any `install`."""
    attributes = {**vars(module), **vars(module).get(INSTALLED, {}), INSTALLED: _NOTHING}
    return {name: value for name, value in attributes.items() if value is not _NOTHING}


def without_installed(module: nn.Module) -> dict[str, Any]:
    """What pickle and `copy.deepcopy` would take of the module, had nothing been installed."""
    own, installed = own_attributes(module), {INSTALLED, *vars(module)[INSTALLED]}
    state: dict[str, Any] = type(module).__getstate__(module)
    return {k: own[k] if k in installed else v for k, v in state.items() if k in own or k not in installed}


def state_of(module: nn.Module) -> dict[str, Any]:
    """The attributes that the module's author gave it, other than parameters, buffers and children."""
    return {
        name: value for name, value in own_attributes(module).items() if name not in _torch.MODULE_INTERNALS
    }


def own_tensors(module: nn.Module) -> dict[str, Tensor]:
    parameters, buffers, _ = _torch.registries(module)
    return {name: tensor for name, tensor in (*parameters.items(), *buffers.items()) if tensor is not None}


def python_modules(model: nn.Module, prefix: str = "") -> dict[str, nn.Module]:
    """The modules by path, without those of TorchScript, which cannot be inspected or changed."""
    named = model.named_modules(prefix=prefix)
    return {path: module for path, module in named if not isinstance(module, torch.jit.ScriptModule)}


def has_scripted(model: nn.Module) -> bool:
    return any(isinstance(module, torch.jit.ScriptModule) for module in model.modules())


def like(original: Tensor, value: Tensor) -> Tensor:
    """`value` as a parameter if `original` is one. `requires_grad` stays, since PyTorch picks kernels by it."""
    return nn.Parameter(value, original.requires_grad) if isinstance(original, nn.Parameter) else value


def twin(model: nn.Module, convert: Callable[[Tensor], Tensor]) -> nn.Module:
    """A copy of `model` in which each tensor is `convert(tensor)`. Tied tensors stay tied.

    It works where `copy.deepcopy` does not: tensors with a gradient history are detached, and an
    attribute that cannot be copied, such as a lock, is shared. torch.compile's wrappers are left out.
    """
    memo: dict[int, Any] = {}
    wrappers = {
        module: inner for module in model.modules() if (inner := _torch.uncompiled(module)) is not module
    }
    modules = [module for module in python_modules(model).values() if module not in wrappers]
    for module in modules:
        memo[id(module)] = object.__new__(type(module))
        for part in parts([own_tensors(module), state_of(module)]):
            if isinstance(part, Tensor) and id(part) not in memo and not is_lazy(part):
                memo[id(part)] = like(part, convert(part))
        # A hook may be a method of an object in which the user collects results.
        for hook in (hook for table in _torch.forward_hooks(module) for hook in table.values()):
            if not is_library_hook(hook) and not isinstance(getattr(hook, "__self__", None), nn.Module):
                memo[id(hook)] = hook
    memo.update({id(wrapper): memo[id(inner)] for wrapper, inner in wrappers.items()})
    for module in modules:
        for function in state_of(module).values():
            if isinstance(function, FunctionType):
                memo[id(function)] = _rebound(function, memo)
    for module in modules:
        copied = vars(memo[id(module)])
        for name, value in own_attributes(module).items():
            if isinstance(value, _ATOMS):
                copied[name] = value
            elif name in _torch.MODULE_INTERNALS and not value:
                copied[name] = type(value)()
            elif name != "_compiled_call_impl":
                try:
                    copied[name] = copy.deepcopy(value, memo)
                except Exception:
                    copied[name] = value
    return memo[id(model)]  # type: ignore[no-any-return]


def _rebound(function: FunctionType, memo: dict[int, Any]) -> FunctionType:
    """A function such as `lambda x: self.conv(x)`, closed over the twin's modules and not the original's."""
    cells = []
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # The cell is empty.
            cell = CellType(memo[id(cell.cell_contents)]) if id(cell.cell_contents) in memo else cell
        cells.append(cell)
    if all(new is old for new, old in zip(cells, function.__closure__ or (), strict=True)):
        return function
    rebound = FunctionType(function.__code__, function.__globals__, None, function.__defaults__, tuple(cells))
    rebound.__kwdefaults__ = function.__kwdefaults__
    vars(rebound).update(vars(function))
    return rebound


def is_library_hook(hook: Callable[..., Any]) -> bool:
    """Whether a hook is part of how a layer computes, as `weight_norm` is, and so can be traced."""
    return str(getattr(hook, "__module__", "")).partition(".")[0] in ("torch", "transformers")


def fp32_value(tensor: Tensor) -> Tensor:
    """A weight of an optimized model as the plain FP32 tensor that it stands for."""
    if (value := value_if_hollow(tensor)) is not None:
        return value
    made_at, original = getattr(tensor, ORIGINAL, (None, None))
    if made_at is None:
        return tensor.detach()
    current = original is not None and made_at == _torch.version(tensor)
    return original if current else tensor.detach().float()  # type: ignore[return-value]


def scratch(model: nn.Module) -> nn.Module:
    """An FP32 twin whose forward can run without changing `model`. It shares the parameters."""
    return twin(model, lambda t: fp32_value(t) if isinstance(t, nn.Parameter) else fp32_value(t).clone())


def native_dtype(model: nn.Module) -> torch.dtype:
    """The dtype in which most of the model's weights are stored."""
    sizes: Counter[torch.dtype] = Counter()
    for weight in model.parameters():
        if not is_lazy(weight) and weight.is_floating_point():
            sizes[torch.float32 if hasattr(weight, ORIGINAL) else weight.dtype] += weight.numel()
    return sizes.most_common(1)[0][0] if sizes else torch.float32


class ScriptedModel(nn.Module):
    """A Python shell for a TorchScript model, whose own attributes cannot be replaced."""

    def __init__(self, scripted: nn.Module) -> None:
        super().__init__()
        self.scripted = scripted

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.scripted(*args, **kwargs)
