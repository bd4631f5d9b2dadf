"""What a Python function refers to: its closure, its defaults and its globals."""

import gc
import weakref
from collections.abc import Iterator
from types import BuiltinMethodType, CellType, FunctionType, GeneratorType, MethodType, ModuleType
from typing import Any

from torch import Tensor, nn

from bf16lab.transforms.modules.contents import SCALARS, contents_of
from bf16lab.transforms.modules.installing import Wrapper
from bf16lab.transforms.modules.origins import Origin, origin_of


class ReboundGlobals(dict[str, Any]):
    """A function's globals, in which the names of the original's parts stand for the copy's."""

    def __init__(self, real: dict[str, Any]) -> None:
        super().__init__({name: real[name] for name in ("__name__", "__builtins__") if name in real})
        self.real = getattr(real, "real", real)

    def __missing__(self, name: str) -> Any:
        return self.real[name]


def _names_in(code: Any) -> Iterator[str]:
    yield from code.co_names
    for inner in code.co_consts:
        if hasattr(inner, "co_names"):
            yield from _names_in(inner)


def globals_read(function: FunctionType) -> dict[str, Any]:
    """The globals that one of the user's functions names. A library's function has none that matter."""
    namespace = function.__globals__
    if origin_of(namespace.get("__name__")) is not Origin.USER:
        return {}
    real = getattr(namespace, "real", namespace)
    return {name: namespace[name] for name in _names_in(function.__code__) if name in real}


def references(value: Any, *, from_hook: bool) -> list[Any]:
    """What code that holds `value` can reach through it.

    From a hook, the objects and the keys in which it may be collecting results are left out: those stay the user's.
    """
    if isinstance(value, FunctionType):
        named = [
            part for part in globals_read(value).values() if isinstance(part, (nn.Module, Tensor, dict, list))
        ]
        return [*(value.__closure__ or ()), value.__defaults__, value.__kwdefaults__, *named]
    if isinstance(value, Wrapper):
        return [value.module]
    if isinstance(value, weakref.ref):
        return [value()]
    if isinstance(value, (dict, CellType)):
        contents = contents_of(value)
        is_lookup_table = all(type(item) is str for item in contents.values())
        return [*contents.values(), *(contents if is_lookup_table or not from_hook else ())]
    if type(value) in SCALARS or isinstance(value, (type, ModuleType, Tensor, GeneratorType)):
        return []
    is_partial = hasattr(type(value), "keywords")
    is_helper = not from_hook and origin_of(type(value).__module__) is Origin.USER
    if is_partial or is_helper or isinstance(value, (list, tuple, MethodType, BuiltinMethodType, nn.Module)):
        return gc.get_referents(value)
    return []
