"""Find every mutable value that a module's code can read: on its modules, their classes, in closures and globals.

The search follows names. An attribute or a global is entered once some code that ran mentions its name, so a
tokenizer that the model merely carries costs nothing. Code that computes names, as `getattr` can, opens them all.
"""

import enum
import gc
import logging
import random
import sys
import threading
import weakref
from collections import defaultdict, deque
from collections.abc import Iterator
from contextvars import ContextVar
from io import IOBase
from types import CellType, CodeType, FrameType, FunctionType, ModuleType, TracebackType
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor, nn

from bf16lab.core import _torch
from bf16lab.transforms.modules.contents import SCALARS, contents_of, users_attributes
from bf16lab.transforms.modules.installing import own_attributes
from bf16lab.transforms.modules.origins import Origin, origin_of

_BY_COMPUTED_NAME = {
    "getattr",
    "hasattr",
    "vars",
    "dir",
    "__dict__",
    "attrgetter",
    "__getattribute__",
    "eval",
}
_NEVER_ENTERED = (CodeType, FrameType, TracebackType, enum.Enum, IOBase, threading.Thread)
_MACHINERY = (
    *("torch._", "torch.fx.graph", "torch.jit", "torch.library", "torch.autograd", "torch.amp"),
    *("torch.cuda.amp", "torch.cpu.amp", "bf16lab.transforms", "typing"),
)
_RANDOM_GENERATORS = (random.Random, np.random.RandomState, np.random.BitGenerator)


class Code(NamedTuple):
    """A function that ran."""

    code: CodeType
    namespace: dict[str, Any]

    @property
    def origin(self) -> Origin:
        return origin_of(self.namespace.get("__name__"))

    @property
    def names(self) -> set[str]:
        texts = (constant for constant in self.code.co_consts if type(constant) is str)
        return {self.code.co_name, *self.code.co_names, *texts}


class Route(NamedTuple):
    """How a value was reached."""

    #: The path of the module that holds it, or else the name that leads to it.
    label: str
    #: Through a class, closure or global, which other models and threads have too.
    shared: bool


class Reach:
    """Walks the values, and hands each mutable one to a method that a subclass defines."""

    def __init__(self, root: nn.Module) -> None:
        self.code: list[Code] = []
        self.names = {"forward", "__call__"}
        self.computes_names = False
        self._visited: dict[int, Any] = {}
        self._entries: set[tuple[int, str]] = set()
        self._paths = {id(module): path for path, module in root.named_modules()}
        #: Attribute values that no code has named yet, and whether a computed name opens them.
        self._unnamed: dict[str, list[tuple[Any, Route, bool]]] = defaultdict(list)
        self._python_modules: list[ModuleType] = []
        self._queue: deque[tuple[Any, Route]] = deque([(root, Route("", False))])
        self._queue += [(table, Route("the global hooks", True)) for table in _torch.global_forward_hooks()]
        self._walk()

    def found_holder(self, holder: Any, route: Route, owner: Any = None) -> None:
        """A container, cell, function or object with slots. With an `owner`, it holds that object's attributes."""

    def found_global(self, namespace: dict[str, Any], name: str) -> None:
        """One name of a Python module."""

    def found_tensor(self, tensor: Tensor, route: Route) -> None:
        """A tensor."""

    def found_opaque(self, value: Any, route: Route) -> None:
        """A value whose state is not made of references: an array, a random generator, a context variable."""

    def add_code(self, ran: Code) -> None:
        """Take in what this function can read. Call it before the function runs, to see the values before."""
        self.code.append(ran)
        names, package = ran.names, str(ran.namespace.get("__name__")).partition(".")[0]
        opened = names - self.names
        self.names |= names
        if not self.computes_names and package not in ("torch", "bf16lab") and names & _BY_COMPUTED_NAME:
            self.computes_names = True
            for waiting in self._unnamed.values():
                self._queue += [(value, route) for value, route, by_any_name in waiting if by_any_name]
        for name in opened:
            self._queue += [(value, route) for value, route, _ in self._unnamed.pop(name, ())]
        for module in self._python_modules:
            self._read_globals(vars(module), opened)
        if ran.origin is not Origin.RUNTIME or package in ("os", "random"):
            self._read_globals(ran.namespace, set(ran.namespace) if "globals" in names else names)
            # A module that the function imports for itself.
            for name in (name for name in ran.code.co_names if name in sys.modules):
                self._read_module(sys.modules[name], names)
        self._walk()

    def _read_globals(
        self, namespace: dict[str, Any], names: set[str], parents: tuple[int, ...] = ()
    ) -> None:
        own = origin_of(namespace.get("__name__")) is Origin.USER
        for name in names & namespace.keys():
            value = namespace[name]
            if (id(namespace), name) not in self._entries and not name.startswith("__"):
                self._entries.add((id(namespace), name))
                self.found_global(namespace, name)
            if isinstance(value, ModuleType):
                self._read_module(value, names, (*parents, id(namespace)))
            elif own or not name.startswith(
                "_"
            ):  # A library's private globals are its caches and registries.
                self._queue.append((value, Route(name, True)))

    def _read_module(self, module: Any, names: set[str], parents: tuple[int, ...] = ()) -> None:
        if not isinstance(module, ModuleType) or module is sys or id(vars(module)) in parents:
            return
        if origin_of(module.__name__) is Origin.USER:
            self._queue.append((module, Route(module.__name__, True)))
        elif not module.__name__.startswith(_MACHINERY):
            self._read_globals(vars(module), names, parents)

    def _walk(self) -> None:
        while self._queue:
            value, route = self._queue.popleft()
            if type(value) not in SCALARS and id(value) not in self._visited:
                self._visited[id(value)] = value
                self._visit(value, route)

    def _visit(self, value: Any, route: Route) -> None:
        kind = type(value)
        if issubclass(kind, Tensor):
            self.found_tensor(value, route)
            if users_attributes(value):
                self._visit_attributes(value, vars(value), route)
        elif issubclass(kind, type):
            self._visit_class(value)
        elif kind is FunctionType:
            self._visit_function(value, route.label)
        elif issubclass(kind, ModuleType):
            self._visit_python_module(value)
        elif issubclass(kind, (*_RANDOM_GENERATORS, ContextVar, threading.local, logging.Logger)):
            self.found_opaque(value, route)
        elif kind is weakref.ref:
            self._queue.append((value(), route))
        elif kind in weakref.ProxyTypes:
            self._queue.append((value.__repr__.__self__, route))
        elif issubclass(kind, nn.Module):
            self._visit_object(value, Route(self._paths.get(id(value), route.label), route.shared))
        elif hasattr(kind, "cache_info"):
            self.found_opaque(value, route)
        elif not (issubclass(kind, _NEVER_ENTERED) or str(kind.__module__).startswith(_MACHINERY)):
            self._visit_object(value, route)

    def _visit_object(self, value: Any, route: Route) -> None:
        kind = type(value)
        if issubclass(kind, Iterator) or _has_buffer(value):
            self.found_opaque(value, route)
            if issubclass(kind, Iterator) and origin_of(kind.__module__) is Origin.RUNTIME:
                return
        attributes = object.__getattribute__(value, "__dict__") if kind.__dictoffset__ else None
        mutable = issubclass(kind, (dict, list, set, deque, CellType)) or hasattr(kind, "__slots__")
        if mutable or isinstance(value, nn.Module):
            self.found_holder(value, route)
        self._queue.append((kind, route))
        if attributes is not None:
            self._visit_attributes(value, attributes, route)
        if isinstance(value, nn.Module):
            tables = *_torch.registries(value), *_torch.forward_hooks(value)
            self._queue += [(table, route) for table in tables]
        self._queue += [(part, route) for part in gc.get_referents(value) if part is not attributes]
        if isinstance(value, np.ndarray) and value.dtype == object:
            self._queue += [(part, route) for part in value.flat]

    def _visit_attributes(self, owner: Any, attributes: dict[str, Any], route: Route) -> None:
        self._visited[id(attributes)] = attributes
        self.found_holder(attributes, route, owner)
        is_module = isinstance(owner, nn.Module)
        own = users_attributes(owner) if isinstance(owner, Tensor) else dict(attributes)
        for name, value in (own_attributes(owner) if is_module else own).items():
            if not (is_module and name in _torch.MODULE_INTERNALS):
                self._offer(name, value, route, by_any_name=not str(name).startswith("__"))

    def _offer(self, name: str, value: Any, route: Route, *, by_any_name: bool) -> None:
        if name in self.names or (self.computes_names and by_any_name):
            self._queue.append((value, route))
        elif type(value) not in SCALARS:
            self._unnamed[name].append((value, route, by_any_name))

    def _visit_class(self, kind: type) -> None:
        origin, route = origin_of(kind.__module__), Route(kind.__name__, True)
        if origin is Origin.RUNTIME:
            return
        self.found_holder(kind, route, kind)
        self._queue += [(base, route) for base in kind.__bases__]
        for name, value in contents_of(kind).items():
            is_setting = origin is Origin.USER and not (callable(value) or name.startswith("__"))
            self._offer(name, value, route, by_any_name=is_setting)

    def _visit_function(self, function: FunctionType, label: str) -> None:
        route, cells = Route(label, True), function.__closure__ or ()
        if origin_of(function.__globals__.get("__name__")) is Origin.USER:
            self.found_holder(function, route)
            self._visit_attributes(function, vars(function), route)
            self._queue += [
                (part, route) for part in (*cells, function.__defaults__, function.__kwdefaults__)
            ]
        else:  # It may be a decorator around the user's own function.
            self._queue += [(part, route) for cell in cells for part in contents_of(cell).values()]

    def _visit_python_module(self, module: ModuleType) -> None:
        if origin_of(module.__name__) is Origin.USER:
            self._visit_attributes(module, vars(module), Route(module.__name__, True))
        elif module is not sys and module.__name__ != "builtins":
            self._python_modules.append(module)
            self._read_module(module, self.names)


def _has_buffer(value: Any) -> bool:
    """Whether a value is a block of memory that can change, as an array or a `bytearray` is."""
    if isinstance(value, (np.ndarray, dict, list, tuple, nn.Module, np.generic)):
        return isinstance(value, np.ndarray)
    try:
        return not memoryview(value).readonly
    except (TypeError, ValueError):
        return False
