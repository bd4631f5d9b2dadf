"""Tell the hooks that are part of how a layer computes from those that the user added."""

from collections.abc import Callable
from typing import Any

from torch import nn

from bf16lab.core import _torch

#: transformers installs its hooks on first need, and notes that under this name. Neither changes any result.
_HOOKS_INSTALLED = "_output_capturing_hooks_installed"


def is_library_hook(hook: Callable[..., Any]) -> bool:
    """Whether a hook is part of how a layer computes, as `weight_norm` is, and so can be traced."""
    return str(getattr(hook, "__module__", "")).partition(".")[0] in ("torch", "transformers")


def is_capturing_hook(value: Any) -> bool:
    """Whether this is the hook with which transformers collects hidden states when a call asks for them."""
    return callable(value) and getattr(value, "__name__", "") == "output_capturing_hook"


def has_user_hooks(module: nn.Module) -> bool:
    """Whether a hook of the user's is on `module`."""
    own = (hook for table in _torch.forward_hooks(module) for hook in table.values())
    return not all(map(is_library_hook, own))


def has_global_hooks() -> bool:
    """Whether a hook runs for every module."""
    return any(_torch.global_forward_hooks())


def _weight_name(hook: Callable[..., Any]) -> str:
    return (
        str(getattr(hook, "name", "") or getattr(hook, "_tensor_name", "")) if is_library_hook(hook) else ""
    )


def computes_a_weight(hook: Callable[..., Any]) -> bool:
    """Whether a hook sets a weight before each call, as those of `weight_norm` and of pruning do."""
    return bool(_weight_name(hook))


def only_calls_forward(module: nn.Module) -> bool:
    """Whether calling a module does nothing to the arguments and the result of its forward."""
    hooks = (hook for table in _torch.forward_hooks(module) for hook in table.values())
    return type(module).__call__ is nn.Module.__call__ and all(map(computes_a_weight, hooks))


def library_attributes(module: nn.Module) -> set[str]:
    """The attributes that a library sets by itself, such as the weight that `weight_norm` computes on each call."""
    return {_HOOKS_INSTALLED, *map(_weight_name, _torch.forward_hooks(module)[0].values())}
