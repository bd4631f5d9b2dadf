"""Run a module once in FP32, to learn what it returns and what it changes."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from bf16lab import _torch, trees
from bf16lab.modes import exact
from bf16lab.transforms.twin import is_library_hook, own_tensors, python_modules, scratch, state_of
from bf16lab.trees import Call


@dataclass(frozen=True)
class Observation:
    #: The twin that ran, with whatever it caches on its first call in place.
    module: nn.Module
    output: Any
    writes_inputs: bool
    #: Paths of the modules that the first call changed, and of those that every call changes.
    touched: list[str]
    stateful: list[str]


def recomputes_weights(module: nn.Module) -> bool:
    """Whether a hook such as `weight_norm` sets attributes of the module on every call."""
    return any(map(is_library_hook, _torch.forward_hooks(module)[0].values()))


def has_user_hooks(module: nn.Module) -> bool:
    return not all(is_library_hook(hook) for table in _torch.forward_hooks(module) for hook in table.values())


def observe(model: nn.Module, call: Call, device: torch.device, *, root_hooks: bool = True) -> Observation:
    """Neither `model` nor `call` is changed."""
    with exact(device):
        module = scratch(model)
    for table in [] if root_hooks else _torch.forward_hooks(module):
        for key in [key for key, hook in table.items() if not is_library_hook(hook)]:
            del table[key]
    output, writes_inputs, touched = _run(module, call, device)
    stateful: list[str] = []
    if touched:
        output, writes_inputs, stateful = _run(module, call, device)
    return Observation(module, output, writes_inputs, touched, stateful)


def _run(module: nn.Module, call: Call, device: torch.device) -> tuple[Any, bool, list[str]]:
    def states() -> dict[str, Any]:
        modules = python_modules(module).items()
        return {path: [own_tensors(m), {} if recomputes_weights(m) else state_of(m)] for path, m in modules}

    with exact(device):
        args, kwargs = inputs = trees.clone(call)
        held = states()  # Keeps replaced tensors alive, so that their ids are not reused.
        before = {path: _fingerprint(state) for path, state in held.items()}
        inputs_before = _fingerprint(inputs)
        output = module(*args, **kwargs)
    changed = [path for path, state in states().items() if _fingerprint(state) != before.get(path)]
    return output, _fingerprint(inputs) != inputs_before, changed


def _fingerprint(value: Any) -> list[object]:
    def mark(part: Any) -> object:
        if isinstance(part, Tensor):
            return id(part), _torch.version(part)
        return repr(part) if isinstance(part, (bool, int, float, str)) else type(part)

    return [mark(part) for part in trees.parts(value)]
