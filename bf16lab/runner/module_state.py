"""The settings in the user's own modules, which a fresh import in the worker would not have.

A pickle names a module, or a class or function in one, and the worker imports it. What was assigned since the
import, such as `config.TEMPERATURE = 2`, travels as a list of assignments that the worker repeats.
"""

import dis
import enum
import os
import sys
import uuid
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from importlib import import_module
from types import CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

from bf16lab.runner.libraries import is_third_party, is_users, is_users_function

#: Code that uses one of these may read a global without naming it.
_REFLECTION = {"getattr", "vars", "globals", "__dict__", "eval"}
_SCALARS = (bool, int, float, str)
_IMPORTED = uuid.uuid4().hex


class Assignment(NamedTuple):
    module: str
    #: The path from the module to the attribute, such as ("Config", "gain"). A number is an index.
    path: tuple[str, ...]
    value: Any


def this_process() -> tuple[str, int]:
    return _IMPORTED, os.getpid()


def apply(assignments: list[Assignment], origin: tuple[str, int]) -> None:
    """Repeat the assignments. In the process that they came from, they hold already."""
    if origin == this_process():
        return
    for module, (*parents, name), value in assignments:
        owner: Any = import_module(module)
        for parent in parents:
            owner = owner[int(parent)] if parent.isdecimal() else getattr(owner, parent)
        holds = type(value) in _SCALARS and repr(getattr(owner, "__dict__", {}).get(name)) == repr(value)
        if not holds:  # A compiled class refuses even the value that it has.
            setattr(owner, name, value)


class Reads:
    """Follows the user's code from the objects that it is shown, to what that code may read."""

    def __init__(self) -> None:
        #: The modules that the worker will import.
        self.modules: set[str] = set()
        #: Every name and string in the code so far.
        self._names: set[str] = set()
        #: The dotted names at which the code finds the class or function that was defined there,
        #: each with the attributes that it has now.
        self.definitions: dict[str, str] = {}
        #: The modules of installed packages that the code uses, and the names in their code that it reaches.
        self._libraries: set[str] = set()
        self._library_names: set[str] = set()
        self._code: set[CodeType] = set()
        self._done: set[tuple[str, tuple[str, ...]]] = set()

    def add_module(self, name: str) -> None:
        if is_third_party(name):
            self._libraries.add(name)
        file = getattr(sys.modules.get(name), "__dict__", {}).get("__file__")
        if name != "__main__" and is_users(name) and (file or hasattr(sys.modules.get(name), "__path__")):
            self.modules.add(name)

    def add_imported(self, value: Any) -> None:
        """A class or function that the worker gets by importing its module."""
        if is_users(module := getattr(value, "__module__", None)):
            self.add_module(str(module))
            self._names.update(getattr(value, "__qualname__", "").split("."))

    def add_layer_class(self, kind: type) -> None:
        """A layer's class and its bases, of which some may be an installed package's."""
        for base in kind.__mro__:
            if is_third_party(base.__module__):
                self._libraries.add(base.__module__)
                self._library_names.update(base.__qualname__.split("."))

    def add_function(self, function: FunctionType) -> None:
        if is_users(function.__globals__.get("__name__", "__main__")):
            self._add_code(function.__code__, function.__globals__.get("__package__") or "")

    def _add_code(self, code: CodeType, package: str) -> None:
        if code in self._code:
            return
        self._code.add(code)
        self._names.update(code.co_names, (text for text in code.co_consts if isinstance(text, str)))
        for step in dis.get_instructions(code):
            if step.opname == "IMPORT_NAME":  # It may be relative to any package above the function's.
                parts = package.split(".")
                for depth in range(len(parts) + 1):
                    name = ".".join(filter(None, [*parts[:depth], step.argval]))
                    self.add_module(name)
                    self.add_module(name.partition(".")[0])
        for inner in code.co_consts:
            if isinstance(inner, CodeType):
                self._add_code(inner, package)

    def new_assignments(self) -> list[Assignment]:
        """Those not returned before. Pickling them may show more code, so ask until there are none."""
        found: list[Assignment] = []
        known = None
        growing = self.modules, self._names, self._libraries, self._library_names
        while known != (known := [len(names) for names in growing]):
            for module in sorted(self._libraries):
                for name, value in list(vars(sys.modules[module]).items()):
                    if name in self._names or name in self._library_names:
                        found += self._visit_library(module, (name,), value)
            for module in sorted(self.modules):
                for name, value in list(vars(sys.modules[module]).items()):
                    by_reflection = self._names & _REFLECTION and _is_plain(value)
                    if (name in self._names or by_reflection) and not name.startswith("__"):
                        found += self._visit(module, (name,), value)
        return found

    def _visit_library(self, module: str, path: tuple[str, ...], value: Any) -> Iterator[Assignment]:
        """Only a library's public numbers, strings and flags count. The rest is state of this process."""
        if (module, path) in self._done:
            return
        self._done.add((module, path))
        package = module.partition(".")[0]
        if type(value) in _SCALARS and not path[-1].startswith("_"):
            yield Assignment(module, path, value)
        elif isinstance(value, ModuleType) and value.__name__.partition(".")[0] == package:
            self.add_module(value.__name__)
        elif isinstance(value, type) and (value.__module__, value.__qualname__) == (module, ".".join(path)):
            for name, attribute in list(vars(value).items()):
                if name != "__init__":  # It has run already.
                    yield from self._visit_library(module, (*path, name), attribute)
        else:
            for function in _functions_in(value):
                if str(function.__module__).partition(".")[0] == package:
                    self.add_module(function.__module__)
                    self._library_names.update(function.__code__.co_names)

    def _visit(self, module: str, path: tuple[str, ...], value: Any) -> Iterator[Assignment]:
        if (module, path) in self._done:
            return
        self._done.add((module, path))
        functions = list(_functions_in(value))
        for function in functions:
            self.add_function(function)
        defined = value if isinstance(value, type) else functions[-1] if functions else None
        if defined is None or (defined.__module__, defined.__qualname__) != (module, ".".join(path)):
            is_patch = bool(functions) and functions[-1].__code__.co_filename != "<string>"
            if not path[-1].startswith("__") or (is_patch and is_users(functions[-1].__module__)):
                yield Assignment(module, path, value)
            return
        names = sorted(name for name in getattr(value, "__dict__", ()) if not name.startswith("__"))
        self.definitions[".".join([module, *path])] = " ".join(names)
        if isinstance(value, FunctionType):
            for inner, state in _state_of(value):
                yield Assignment(module, (*path, *inner), state)
        elif isinstance(value, type):
            for base in value.__mro__[1:]:
                self.add_imported(base)
            for name, attribute in list(vars(value).items()):
                # The import makes slots, the fields of a named tuple and the members of an enum.
                is_data = not hasattr(type(attribute), "__get__") and not isinstance(value, enum.EnumType)
                if is_data or any(_functions_in(attribute)):
                    yield from self._visit(module, (*path, name), attribute)


def _state_of(function: FunctionType) -> Iterator[tuple[tuple[str, ...], Any]]:
    """A function's defaults and attributes, and the variables of the user's decorators, each with its path."""
    for name in ("__defaults__", "__kwdefaults__"):
        if getattr(function, name):
            yield (name,), getattr(function, name)
    for name, attribute in vars(function).items():
        if not name.startswith("__"):
            yield (name,), attribute
    for index, cell in enumerate(function.__closure__ or () if is_users_function(function) else ()):
        with suppress(ValueError):  # The variable has no value.
            if not isinstance(cell.cell_contents, (FunctionType, type)):
                yield ("__closure__", str(index), "cell_contents"), cell.cell_contents
    if isinstance(wrapped := vars(function).get("__wrapped__"), FunctionType):
        for path, state in _state_of(wrapped):
            yield ("__wrapped__", *path), state


def _functions_in(value: Any) -> Iterator[FunctionType]:
    """A function, or those inside a method, a property or a decorator. The innermost comes last."""
    if isinstance(value, FunctionType):
        yield value
    if isinstance(value, property):
        yield from _functions_in(value.fget)
    elif isinstance(value, (staticmethod, classmethod)):
        yield from _functions_in(value.__func__)
    elif callable(value) and not isinstance(value, (type, ModuleType)):
        if (wrapped := getattr(value, "__dict__", {}).get("__wrapped__")) is not None:
            yield from _functions_in(wrapped)
    elif isinstance(value, cached_property):
        yield from _functions_in(value.func)


def _is_plain(value: Any) -> bool:
    return value is None or isinstance(value, (int, float, str, tuple, list, dict))
