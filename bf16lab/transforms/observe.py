"""Run a module once in FP32, to learn what it returns and what it changes."""

import copy
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from bf16lab import _torch, trees
from bf16lab.modes import exact
from bf16lab.transforms.twin import is_library_hook, own_tensors, python_modules, scratch, state_of
from bf16lab.trees import Call

Guard = AbstractContextManager[Any]
_UNGUARDED = nullcontext()


@dataclass(frozen=True)
class Observation:
    #: The twin that ran.
    module: nn.Module
    output: Any
    writes_inputs: bool
    #: Paths of the modules that the call changed. Even a cache filled once may depend on the inputs.
    stateful: list[str]


def recomputes_weights(module: nn.Module) -> bool:
    """Whether a hook such as `weight_norm` sets attributes of the module on every call."""
    return any(map(is_library_hook, _torch.forward_hooks(module)[0].values()))


def has_user_hooks(module: nn.Module) -> bool:
    return not all(is_library_hook(hook) for table in _torch.forward_hooks(module) for hook in table.values())


def observe(
    model: nn.Module,
    call: Call,
    device: torch.device,
    *,
    root_hooks: bool = True,
    guard: Guard = _UNGUARDED,
) -> Observation:
    """Neither `model` nor `call` is changed. The forward runs inside `guard`."""
    with exact(device):
        module = scratch(model)
    for table in [] if root_hooks else _torch.forward_hooks(module):
        for key in [key for key, hook in table.items() if not is_library_hook(hook)]:
            del table[key]
    return Observation(module, *_run(module, call, device, guard))


def _run(module: nn.Module, call: Call, device: torch.device, guard: Guard) -> tuple[Any, bool, list[str]]:
    def states() -> dict[str, Any]:
        modules = python_modules(module).items()
        return {path: [own_tensors(m), _lasting_state(m)] for path, m in modules}

    with exact(device):
        args, kwargs = inputs = trees.clone(call)
        held = states()  # Keeps replaced tensors alive, so that their ids are not reused.
        before = {path: _fingerprint(state) for path, state in held.items()}
        inputs_before = _fingerprint(inputs)
        with guard:
            output = module(*args, **kwargs)
    changed = [path for path, state in states().items() if _fingerprint(state) != before.get(path)]
    return output, _fingerprint(inputs) != inputs_before, changed


def _lasting_state(module: nn.Module) -> dict[str, Any]:
    """Without private flags, such as the one with which transformers marks its hooks as installed."""
    state = {} if recomputes_weights(module) else state_of(module)
    return {name: value for name, value in state.items() if not (name[0] == "_" and isinstance(value, bool))}


@contextmanager
def state_restored(model: nn.Module, paths: list[str]) -> Iterator[None]:
    """Undo what the block does to the attributes and buffers of these modules."""
    saved: list[tuple[Any, Any]] = []
    for module in map(model.get_submodule, paths):
        saved.append((vars(module), dict(vars(module))))
        for part in trees.parts([_torch.registries(module)[1], *state_of(module).values()]):
            if isinstance(part, Tensor):
                saved.append((part, part.clone()))
            elif isinstance(part, (list, dict)):
                saved.append((part, copy.copy(part)))
            elif hasattr(part, "__dict__") and not callable(part) and not isinstance(part, ModuleType):
                saved.append((vars(part), dict(vars(part))))
    try:
        yield
    finally:
        for live, before in saved:
            if isinstance(live, Tensor):
                live.data = before
            elif isinstance(live, list):
                live[:] = before
            else:
                live.clear()
                live.update(before)


def _fingerprint(value: Any) -> list[object]:
    def mark(part: Any) -> object:
        if isinstance(part, Tensor):
            return id(part), _torch.version(part)
        return repr(part) if isinstance(part, (bool, int, float, str)) else type(part)

    return [mark(part) for part in trees.parts(value)]
