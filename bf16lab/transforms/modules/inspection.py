"""Questions about a module tree."""

from collections import Counter

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from bf16lab.core import _torch


def own_tensors(module: nn.Module) -> dict[str, Tensor]:
    """A module's parameters and buffers by name, without those of its children."""
    parameters, buffers, _ = _torch.registries(module)
    return {name: tensor for name, tensor in (*parameters.items(), *buffers.items()) if tensor is not None}


def python_modules(model: nn.Module, prefix: str = "") -> dict[str, nn.Module]:
    """The modules by path, without those of TorchScript, which cannot be inspected or changed."""
    named = model.named_modules(prefix=prefix)
    return {path: module for path, module in named if not isinstance(module, torch.jit.ScriptModule)}


def has_scripted(model: nn.Module) -> bool:
    """Whether any part of the model is TorchScript."""
    return any(isinstance(module, torch.jit.ScriptModule) for module in model.modules())


def native_dtype(model: nn.Module) -> torch.dtype:
    """The dtype in which most of the model's weights are stored."""
    sizes: Counter[torch.dtype] = Counter()
    for weight in model.parameters():
        if not is_lazy(weight) and weight.is_floating_point():
            sizes[weight.dtype] += weight.numel()
    return sizes.most_common(1)[0][0] if sizes else torch.float32


class ScriptedModel(nn.Module):
    """A Python shell for a TorchScript model, whose own attributes cannot be replaced."""

    def __init__(self, scripted: nn.Module) -> None:
        super().__init__()
        self.scripted = scripted

    def forward(self, *args: object, **kwargs: object) -> object:
        return self.scripted(*args, **kwargs)
