"""Attributes that bf16lab sets on a module, kept apart from those that its author gave it."""

from collections.abc import Callable
from types import MethodType
from typing import Any

from torch import nn

#: The attribute under which a module lists what was installed on it, each as (what it replaced, the value).
INSTALLED = "_bf16lab_installed"
_NOTHING = ...


def install(module: nn.Module, name: str, value: Any) -> None:
    """Set an attribute on this one instance. Copies of the module will not have it."""
    replaced = own_attributes(module).get(name, _NOTHING) if name in vars(module) else _NOTHING
    vars(module).setdefault(INSTALLED, {})[name] = replaced, value
    vars(module)[name] = value


def own_attributes(module: nn.Module) -> dict[str, Any]:
    """A module's attributes without what was installed. What the user has set over that since is kept."""
    attributes = dict(vars(module))
    for name, (replaced, value) in attributes.pop(INSTALLED, {}).items():
        if name in attributes and attributes[name] is value:
            attributes[name] = replaced
            if replaced is _NOTHING:
                del attributes[name]
    return attributes


def without_installed(module: nn.Module) -> dict[str, Any]:
    """What pickle and `copy.deepcopy` would take of the module, had nothing been installed."""
    own, installed = own_attributes(module), {INSTALLED, *vars(module)[INSTALLED]}
    state: dict[str, Any] = type(module).__getstate__(module)
    return {k: own[k] if k in installed else v for k, v in state.items() if k in own or k not in installed}


def current_forward(module: nn.Module) -> Callable[..., Any]:
    """The module's forward, for wrapping. If it is the class's, it follows later changes to the class."""
    return vars(module).get("forward") or MethodType(_class_forward, module)


def _class_forward(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    return type(self).forward(self, *args, **kwargs)


class Wrapper:
    """The base of what is installed as a module's `forward`. A copy of it is the copied module's plain forward."""

    module: nn.Module
    __wrapped__: Callable[..., Any]
